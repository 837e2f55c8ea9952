from taskzoo.commands.predict import count_inputs
from taskzoo.core.data import DataModule
from taskzoo.core.data.loaders import Clip
from taskzoo.core.items import Item


def test_the_stretches_of_a_video_count_as_one_input():
    data = DataModule()
    sources = {"a//0": "a", "a//32": "a", "b//0": "b", "scene/1": "scene", "scene/2": "scene"}
    data.items = {"predict": [Item(name, source, ()) for name, source in sources.items()]}
    data.clips = {name: Clip(range(32), []) for name in sources if "//" in name}
    assert count_inputs(data, sources) == 4
    assert count_inputs(data, {"a//32", "scene/1"}) == 2
