"""Modules from `extract` and `graph_module` that were saved, by this release or an earlier one."""

import io
import pkgutil
import re

import pytest
import torch
from torch.testing import assert_close

from modflow import ModflowError, saved
from tests import saved_models
from tests.helpers import ROOT, python, saved_and_loaded

DATA = ROOT / "tests" / "data"


def version_1():
    return torch.load(DATA / "modules-version1.pt", weights_only=False)


def to_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


SOURCES = {
    "version 1": version_1,
    "version 1, saved again": lambda: saved_and_loaded(version_1()),
    "today's": lambda: saved_and_loaded(saved_models.cases()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_kind_of_module_loads_and_runs(source):
    loaded = SOURCES[source]()
    model, x = loaded["model"], loaded["x"]
    for mask in (loaded["mask"], torch.ones(2, 3, dtype=torch.bool)):  # on either branch
        want = model(x, mask).logits
        assert_close(loaded["replay"](x, mask).logits, want)
        assert_close(loaded["replay with a function"](x, mask, torch.tanh).logits, want.tanh())
        features = loaded["head"](x, mask)
        assert_close(features["a"], model.a(x))
        assert_close(loaded["tail"](features["a"].clone(), mask=mask), want)
    for name in ("method part", "method replay"):
        assert_close(loaded[name](x), model.encode(x))
    assert_close(loaded["symbolic replay"](x), model.b(x).tanh())
    assert_close(loaded["edited replay"](x), model.b(x).exp())


def test_a_head_a_tail_and_a_replay_of_version_1():
    loaded = torch.load(DATA / "modules.pt", weights_only=False)
    assert_close(loaded["tail"](loaded["head"](loaded["x"]).clone()), loaded["y"])
    assert_close(loaded["replay"](loaded["x"]), loaded["y"])
    assert_close(loaded["replay"].train()(loaded["x"]), loaded["y"])


def test_version_1_loads_where_modflow_was_not_imported_yet():
    script = f"""import torch
loaded = torch.load({str(DATA / "modules.pt")!r}, weights_only=False)
torch.testing.assert_close(loaded["tail"](loaded["head"](loaded["x"])), loaded["y"])"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_a_file_names_nothing_of_modflow_but_the_loader():
    assert set(re.findall(rb"modflow\.[\w.]+", to_bytes(saved_models.cases()))) == {
        b"modflow.saved"
    }


def test_every_tag_leads_somewhere():
    for tag, location in saved._LOCATIONS.items():
        assert saved.tag_of(pkgutil.resolve_name(location)) == tag


def test_a_file_from_a_newer_modflow_says_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "VERSION", saved.VERSION + 1)
        content = to_bytes(saved_models.cases()["head"])
    with pytest.raises(ModflowError, match="Upgrade modflow"):
        torch.load(io.BytesIO(content), weights_only=False)
