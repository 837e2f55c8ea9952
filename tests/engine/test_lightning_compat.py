"""Lightning's private names are used in one file, which notices when one goes."""

import runpy

import pytest
from pytorch_lightning.plugins.precision import Precision

from taskzoo.engine import lightning_compat
from taskzoo.errors import UserError
from tests.runs import ROOT


def test_a_missing_method_attribute_or_class_is_named(monkeypatch):
    assert lightning_compat.missing_names() == []
    gone = {"Trainer": ("fit", "_signal_connector", "_gone"), "loops.gone.Loop": ("run",)}
    monkeypatch.setattr(lightning_compat, "PRIVATE_NAMES", gone)
    assert lightning_compat.missing_names() == ["Trainer._gone", "loops.gone.Loop"]


def test_no_other_file_uses_them():
    private = {name for names in lightning_compat.PRIVATE_NAMES.values() for name in names if name[0] == "_"}
    sources = (file for top in ("taskzoo", "tasks", "datamodules") for file in (ROOT / top).rglob("*.py"))
    users = {
        file.name
        for file in sources
        if any(f".{name}" in file.read_text() or f"def {name}" in file.read_text() for name in private)
    }
    assert users == {"lightning_compat.py"}


def test_importing_it_fails_loudly_without_one(monkeypatch):
    monkeypatch.delattr(Precision, "_after_closure")
    with pytest.raises(UserError, match="lacks plugins.precision.Precision._after_closure"):
        runpy.run_path(lightning_compat.__file__)
