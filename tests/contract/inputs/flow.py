from tests.flow_files import write_scene


def arguments(folder):
    for scene in range(3):
        write_scene(folder / f"scene{scene}", size=(21, 30), seed=scene)
    return [f"input={folder}"]
