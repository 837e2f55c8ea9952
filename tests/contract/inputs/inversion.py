from tests.inversion_files import write_photos


def arguments(folder):
    return [f"input={write_photos(folder, 5)}"]
