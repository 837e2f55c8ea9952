def arguments(folder):
    return ["count=5"]
