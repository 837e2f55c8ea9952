from importlib import metadata

from taskzoo.errors import install_advice


def test_advice_for_several_extras_names_each_package_once(monkeypatch):
    extras = [("a", "one"), ("b", "one"), ("b", "two"), ("c", "two"), ("d", "three")]
    lines = ["torch", *(f'{package}>=1; extra == "{extra}"' for package, extra in extras)]
    monkeypatch.setattr(metadata, "requires", lambda _: lines)
    advice = install_advice("one,two")
    assert "pip install '.[one,two]'" in advice
    assert advice.endswith("pip install 'a>=1' 'b>=1' 'c>=1'")
