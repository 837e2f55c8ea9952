from taskzoo.datamodules.keypoints.phantoms import phantom_items, write_phantoms


def arguments(folder):
    write_phantoms(folder, list(phantom_items(5, 70)))
    return [f"input={folder}"]
