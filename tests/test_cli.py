"""The command."""

import copy
import http.server
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from contextlib import suppress

import networkx as nx
import pytest
import torch
from torch import nn

from modflow.cli.main import main
from modflow.cli.unfilled import run_with_unfilled_weights
from modflow.cli.values import parse_shape
from tests.helpers import python

MODEL = """
from torch import nn
from parts import make_head

print("chatter")

class Net(nn.Module):
    def __init__(self, width=4, skip=True):
        super().__init__()
        self.a, self.norm, self.spare = nn.Linear(4, width), nn.LayerNorm(width), nn.PReLU()
        self.head, self.skip = make_head(width), skip

    def forward(self, x, scale=1):
        y = self.a(x) * scale
        return self.head(self.norm(y) + y if self.skip else self.norm(y))

def factory():
    return Net()

instance = Net()

if __name__ == "__main__":
    raise SystemExit("ran the main block")
"""
NET = ["old/model.py:Net", "-i", "2,4"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for folder, classes in (("old", 2), ("new", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.py").write_text(MODEL)
        head = f"import torch\ndef make_head(n): return torch.nn.Linear(n, {classes})"
        (tmp_path / folder / "parts.py").write_text(head)
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        actual = main(arguments)
        out, err = capsys.readouterr()
        assert actual == status, err
        command.told = err
        return err if status == 2 else out

    return command


@pytest.mark.parametrize(
    "text",
    [
        "1,3,8",
        "1x3x8",
        "(1, 3, 8)",
        "[1, 3, 8]",
        "1 3 8",
        "1×3×8",
        "torch.Size([1, 3, 8])",
        "(1,3,8,)",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (1, 3, 8)


@pytest.mark.parametrize("name", ["Net", "factory", "instance"])
def test_a_class_a_factory_or_an_instance(run, name):
    assert run("show", f"old/model.py:{name}", "-i", "2x4").startswith("Net: 3 layers, 4 edges")


def test_a_module_with_arguments_and_named_inputs(run):
    layer = [
        "torch.nn:Bilinear",
        "-a",
        "in1_features=2",
        "-a",
        "in2_features=3",
        "-a",
        "out_features=5",
    ]
    text = run("show", *layer, "-i", "input2=7,3:float32", "-i", "input1=7,2")
    assert "<input:input2>" in text and "7×5" in text
    assert "<input:scale>  " in run("show", *NET, "-i", "()")
    assert "<op:mul>" in run("show", *NET, "--kwarg", "scale=2", "--fold", "none")


def test_saving_and_view_options(run):
    run("show", *NET, "--no-reduce", "-o", "net.graphml", "-o", "net.json")
    assert nx.read_graphml("net.graphml").edges["a", "head"]["skip"] is True
    assert run("show", "net.json") == run("show", *NET, "--no-reduce")
    assert run("show", "net.json", "--reduce", "--style", "tree") == run(
        "show", *NET, "--style", "tree"
    )
    assert json.loads(run("show", *NET, "--json"))["format"] == "modflow"


@pytest.mark.parametrize(
    ("question", "data", "line"),
    [
        (["producers", "head"], ["a", "norm"], "a"),
        (["consumers", "a"], ["norm", "head"], "norm"),
        (["upstream", "a"], ["<input:x>"], "<input:x>"),
        (["downstream", "head"], ["<output>"], "<output>"),
        (["between", "a", "head"], ["norm"], "norm"),
        (["find", "LayerNorm", "h*"], ["norm", "head"], "norm"),
        (["unused"], {"spare": "never ran"}, "spare  never ran"),
        (
            ["stages", "1"],
            [
                {
                    "nodes": ["a", "norm", "head"],
                    "params": 38,
                    "split_point": None,
                    "macs": 48,
                    "weight_bytes": 152,
                }
            ],
            "stage 0  38 parameters  152 B  48 MACs  3 nodes  from a",
        ),
    ],
)
def test_questions(run, question, data, line):
    arguments = [question[0], *NET, *question[1:]]
    assert json.loads(run(*arguments, "--json")) == data
    assert run(*arguments).splitlines()[0] == line


def test_cuts(run):
    assert run("cuts", *NET) == "norm  2×4  after a\nhead  2×4  after norm\n"
    cut = {"after": "a", "before": "norm", "split_point": "norm", "shape": [2, 4]}
    assert json.loads(run("cuts", *NET, "--json"))[0] == cut


def test_chains(run):
    assert run("chains", *NET, "-a", "skip=false", "LayerNorm", "Linear") == "norm → head\n"


def test_diff_guards_an_architecture(run):
    run("show", *NET, "-o", "net.json")
    assert run("diff", "net.json", *NET) == "no difference\n"
    assert "- edge a → head" in run("diff", "net.json", *NET, "-a", "skip=False", status=1)
    # Two files of one name, each with a neighbour of one name.
    changed = json.loads(run("diff", "new/model.py:Net", *NET, "--json", status=1))["changed"]
    assert changed["head"]["params"] == [15, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shwo", "x"], "Did you mean 'show'"),
        (["show", "resnet18"], "try torchvision:resnet18"),
        (["show", "old/model.py"], "try old/model.py:Name"),
        (["show", "old/modle.py:Net"], "Did you mean 'old/model.py'"),
        (["show", "old/model.py:Nett"], "Did you mean 'Net'"),
        (["show", "torchvison:resnet18"], "Did you mean 'torchvision'"),
        (["show", "old/parts.py:make_head"], "--arg NAME=VALUE"),
        (["show", "os:sep"], "must be a torch.nn.Module"),
        (["show", "missing.json"], "Cannot read missing.json"),
        (["show", *NET, "-i", "1,x"], "is not a shape"),
        (["show", *NET, "-i", "scale=1"], "a name of its own"),
        (["show", *NET, "--fold", "exatc"], "Did you mean 'exact'"),
        (["show", *NET, "-o", "net.svgg"], "Did you mean '.svg'"),
        (["show", *NET, "--limit", "ops=2"], "--limit ops=20"),
        (["show", "old/model.py:Net", "-i", "2,5"], "model.py:14, in forward"),
        (["producers", *NET, "haed"], "Did you mean 'head'"),
    ],
)
def test_errors(run, arguments, message):
    told = run(*arguments, status=2)
    assert message in told and "Traceback" not in told and "error.partial" not in told


@pytest.mark.parametrize(("library", "name"), [("torchvision", "resnet18"), ("timm", "resnet18")])
def test_model_libraries(run, library, name):
    pytest.importorskip(library)
    assert run("show", f"{library}:{name}").startswith("ResNet: 41 layers, 45 edges")
    assert "Did you mean 'resnet18'" in run("show", f"{library}:resnet_18", status=2)


def test_a_missing_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install '.[timm]'" in run("show", "timm:resnet18", status=2)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickles_need_trust(run):
    model = nn.Sequential(nn.Linear(4, 2))
    torch.save(model, "model.pt")
    torch.save({"model": model.state_dict(), "epoch": 3}, "weights.pth")
    torch.save(Trap(), "trap.pt")
    with open("model.pkl", "wb") as file:
        pickle.dump(model, file)
    for name in ("model.pt", "model.pkl", "trap.pt"):
        assert "--trust-pickle" in run("show", name, "-i", "4", status=2)
    assert not os.path.exists("sprung")
    for name in ("model.pt", "model.pkl"):
        assert "1 layer," in run("show", name, "-i", "4", "--trust-pickle")
    assert "only weights" in run("show", "weights.pth", status=2)


def test_a_transformers_folder(run):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained("gpt")
    assert "124,439,808 parameters" in run("show", "hf:gpt")
    assert "transformer.h.[0-2]" in run("show", "hf:gpt", "-a", "n_layer=3", "--collapse")
    assert "Did you mean 'n_layer'" in run("show", "hf:gpt", "-a", "nlayer=3", status=2)


OWN_CODE = """
import torch, transformers

class Config(transformers.PretrainedConfig):
    model_type = "homemade"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(9, 4)

    def forward(self, input_ids):
        return self.embed(input_ids)
"""


def test_a_repositorys_own_code_needs_trust(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "old" / "code.py").write_text(OWN_CODE)
    mapping = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    (tmp_path / "old" / "config.json").write_text(
        json.dumps({"model_type": "homemade", "auto_map": mapping})
    )
    assert "--trust-remote-code" in run("show", "hf:old", status=2)
    environment = {**os.environ, "HF_HOME": str(tmp_path / "cache")}
    done = python(
        "-m", "modflow", "show", f"hf:{tmp_path}/old", "--trust-remote-code", env=environment
    )
    assert "Embedding" in done.stdout, done.stderr


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_gated = "gated" in self.path
        self.send_response(401 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def test_each_hub_failure_has_its_own_message(tmp_path):
    pytest.importorskip("transformers")
    script = """
import huggingface_hub.constants, huggingface_hub.utils
from modflow.cli.main import main
main(["show", "hf:someone/gated"]), main(["show", "hf:someone/missing"])
huggingface_hub.constants.HF_HUB_OFFLINE = True
getattr(huggingface_hub.utils, "reset_sessions", int)()  # older versions look only once
main(["show", "hf:someone/model"])
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        done = python("-c", script, env={"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)})
        server.shutdown()
    told = [line for line in done.stderr.splitlines() if line.startswith("modflow:")]
    for line, cause in zip(told, ["is gated", "was not found", "cannot be reached"], strict=True):
        assert cause in line


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["show", "tests/data/version1.json"]]
)
def test_torch_is_not_imported_without_need(arguments):
    done = python("-X", "importtime", "-m", "modflow", *arguments)
    assert done.returncode == 0 and done.stdout
    assert "networkx" in done.stderr.split() and "torch" not in done.stderr.split()


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"capture_output": False, "stdout": writer, "stderr": subprocess.PIPE}
    done = python("-m", "modflow", "show", "tests/data/version1.json", **streams)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_questions_for_acting_on_a_saved_graph(run, capsys):
    run("show", *NET, "-a", "skip=False", "-o", "net.json")
    assert run("fanouts", "net.json", "*Norm", "Linear") == "norm → head\n"
    assert run("parameters", "net.json", "--upstream", "norm").split() == ["a.weight", "a.bias"]
    assert json.loads(run("unused", "net.json", "--grad", "--loss", "<output>", "--json")) == {
        "spare.weight": "never used"
    }
    stages = json.loads(run("stages", "net.json", "2", "--by", "macs", "--json"))
    assert [stage["macs"] for stage in stages] == [32, 16]
    assert "at most 1 stages" in run("stages", "net.json", "2", "--keep-whole", "Net", status=2)
    assert main(["stages", "net.json", "3"]) == 0
    assert "the cuts allow no even split: by params, stage 0" in capsys.readouterr().err
    other = ["diff", "net.json", "old/model.py:Net", "-a", "skip=False", "-i", "3,4", "--renames"]
    run(*other, status=1)
    assert run(*other, "--ignore", "batch") == "no difference\n"


CONFIGURED = """
from dataclasses import dataclass
from torch import nn

@dataclass
class Config:
    layers: int = 1

class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(config.layers)))

    def first(self, x):
        return self.blocks[0](x)

    def forward(self, x):
        return self.blocks(x)

class Pipeline:
    def __init__(self):
        self.net = GPT(Config())

    def __call__(self, x):
        return self.net(x)

pipeline = Pipeline()
"""


def test_a_call_as_the_name_and_a_method(run, tmp_path):
    (tmp_path / "gpt.py").write_text(CONFIGURED)
    call = "gpt.py:GPT(Config(layers={'n:': 3}['n:']))"
    assert "3 layers" in run("show", call, "-i", "4")
    assert "1 layer," in run("show", call, "-i", "4", "--method", "first")
    assert "1 layer," in run("show", "torch.nn:Linear(4, 2)", "-i", "4")
    for name in ("pipeline", "Pipeline"):
        assert "net.blocks.0" in run("show", f"gpt.py:{name}", "-i", "4")
    for advice, *arguments in [
        ("Did you mean 'first'", call, "--method", "frist"),
        ("Did you mean 'GPT'", "gpt.py:GTP()"),
        ("SyntaxError", "gpt.py:GPT(,)"),
        ('write the call: "gpt.py:GPT(config)"', "gpt.py:GPT"),
        ('Write the call: "gpt.py:GPT(config=Config())"', "gpt.py:GPT", "-a", "config=Config()"),
        ("It takes config.", "gpt.py:GPT", "-a", "layers=2"),
        (r"try C:\x\m.py:Name", r"C:\x\m.py"),
    ]:
        assert advice in run("show", *arguments, status=2)


def folder_with(path, **files):
    path.mkdir(parents=True)
    for name, settings in files.items():
        (path / f"{name}.json").write_text(json.dumps(settings))
    return f"hf:{path}"


def test_the_class_that_a_repository_means(run, tmp_path):
    pytest.importorskip("transformers")
    for architecture, told in [
        ("Mine4CausalLM", "GPT2Model, without the head"),
        ("MineForCausalLM", "This is GPT2LMHeadModel"),
    ]:
        config = {"model_type": "gpt2", "n_layer": 1, "architectures": [architecture]}
        run("show", folder_with(tmp_path / architecture, config=config))
        assert told in run.told

    own = {"AutoModelForCausalLM": "code.Model", "AutoModelForSequenceClassification": "code.Other"}
    config = {"model_type": "homemade", "architectures": ["Model"]}
    config["auto_map"] = {"AutoConfig": "code.Config", **own}
    name = folder_with(tmp_path / "own", config=config)
    (tmp_path / "own" / "code.py").write_text(f"{OWN_CODE}\nclass Other(Model): pass\n")
    environment = {**os.environ, "HF_HOME": str(tmp_path / "cache")}
    done = python("-m", "modflow", "show", name, "--trust-remote-code", env=environment)
    assert done.stdout.startswith("Model:"), done.stderr


def test_a_timm_repository_keeps_its_classifier_and_its_size(run, tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("timm")
    config = {"architecture": "resnet18", "num_classes": 7}
    config["pretrained_cfg"] = {"input_size": [3, 160, 160], "num_classes": 7}
    text = run("show", folder_with(tmp_path / "timm", config=config))
    assert "1×3×160×160" in text and "timm_model.fc" in text and "1×7" in text


def test_folders_of_other_libraries_say_what_to_pass(run, tmp_path):
    pytest.importorskip("transformers")
    adapter = folder_with(tmp_path / "lora", adapter_config={"base_model_name_or_path": "a/b"})
    assert "Pass its base model, hf:a/b" in run("show", adapter, status=2)
    index = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    assert "sd/unet, or" in run("show", folder_with(tmp_path / "sd", model_index=index), status=2)
    config = {"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"}
    unet = folder_with(tmp_path / "sd" / "unet", config=config)
    assert '"diffusers:UNet2DModel.from_config(' in run("show", unet, status=2)


class HubWithARevision(Hub):
    def do_HEAD(self, with_body=False):
        if self.path != "/some/repo/resolve/v2/part/config.json":
            self.send_response(404)
            self.send_header(
                "X-Error-Code", "EntryNotFound" if "v2" in self.path else "RevisionNotFound"
            )
            return self.end_headers()
        body = json.dumps({"model_type": "gpt2", "n_layer": 1}).encode()
        self.send_response(200)
        for header in {"ETag": "1", "X-Repo-Commit": "a" * 40, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(body * with_body)

    def do_GET(self):
        self.do_HEAD(with_body=True)


def test_a_revision_and_a_subfolder(tmp_path):
    pytest.importorskip("transformers")
    script = """
from modflow.cli.main import main
main(["show", "hf:some/repo/part@v2"]), main(["show", "hf:some/repo/part@v3"])
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubWithARevision) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        done = python("-c", script, env={"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)})
        server.shutdown()
    assert "h.0.mlp.c_fc" in done.stdout and "no such revision" in done.stderr, done.stderr


@pytest.mark.on_cpu
def test_a_library_model_is_traced_without_initialising_its_weights(run, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    generator_moved, builder = [], torchvision.models.convnext_tiny  # It uses `trunc_normal_`.

    def build():
        before, model = torch.get_rng_state(), builder()
        generator_moved.append(not torch.equal(before, torch.get_rng_state()))
        return model

    monkeypatch.setattr(torchvision.models, "get_model_builder", lambda name: build)
    name, shape = "torchvision:convnext_tiny", ["-i", "1,3,32,32"]
    for arguments in (["show", name], ["show", name, *shape], ["channels", name, *shape]):
        run(*arguments)
    assert generator_moved == [False] * 3
    run("show", name, *shape, "--run", "real")
    assert generator_moved[3:] == [False, True]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("swin_v2_t", ["show", "-i", "1,3,32,32"]),
        ("resnet18", ["show", "--run", "symbolic"]),
        ("resnet18", ["channels", "-i", "1,3,32,32"]),
        ("mobilenet_v3_small", ["show", "-i", "2,3,32,32", "--mode", "train"]),
        ("squeezenet1_1", ["show", "-i", "1,3,32,32", "--run", "real"]),
    ],
)
def test_a_library_model_gives_the_answers_of_a_normal_build(run, name, arguments):
    pytest.importorskip("torchvision")
    command, *options = arguments
    unfilled = run(command, f"torchvision:{name}", *options, "--json"), run.told
    assert (run(command, f"torchvision.models:{name}", *options, "--json"), run.told) == unfilled


def _caught(layer):
    with suppress(BaseException):
        return layer.weight.sum().item()


def _failing(layer):
    if _caught(layer) is None:
        raise ValueError("no values")
    return layer.weight.tolist()


def _written_to_a_buffer(layer):
    buffer = torch.zeros(4)
    buffer[:] = torch.rand(4)
    return buffer.tolist()


@pytest.mark.parametrize(
    "read",
    [
        lambda layer: layer(torch.ones(4)).tolist(),
        lambda layer: layer.weight.data[1:].T.double().tolist(),
        lambda layer: copy.deepcopy(layer).weight.tolist(),
        lambda layer: torch.zeros(4).copy_(layer.bias).tolist(),
        lambda layer: (torch.rand(4) * 2).tolist(),
        lambda layer: nn.init.kaiming_uniform_(torch.empty(4, 4)).tolist(),
        lambda layer: torch.arange(999)[torch.rand(999) > 0.5].shape,
        _written_to_a_buffer,
        _caught,
        _failing,
    ],
)
@pytest.mark.on_cpu
def test_values_that_skipped_fills_would_change_are_those_of_a_normal_build(read):
    torch.manual_seed(0)
    expected = read(nn.Linear(4, 4))
    torch.manual_seed(0)
    assert run_with_unfilled_weights(lambda: read(nn.Linear(4, 4))) == expected


def test_an_error_that_needs_no_values_is_raised_by_the_first_build():
    builds, initialiser = [], nn.init.trunc_normal_

    def job():
        builds.append(nn.Linear(4, 4))
        raise ValueError("wrong")

    with pytest.raises(ValueError, match="wrong"):
        run_with_unfilled_weights(job)
    assert len(builds) == 1 and nn.init.trunc_normal_ is initialiser


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ("efficientnet_b0", "1×3×224×224"),
        ("efficientnet_b3", "1×3×300×300"),
        ("vit_b_32 -a image_size=64", "1×3×64×64"),
        ("r3d_18", "1×3×16×112×112"),
        ("lraspp_mobilenet_v3_large", "1×3×520×520"),
        ("resnet18 -i 2,3,64,64", "2×3×64×64"),
    ],
)
def test_a_torchvision_model_gets_its_published_size(arguments, shape, capsys):
    pytest.importorskip("torchvision")
    assert main(["show", *f"torchvision:{arguments}".split()]) == 0
    assert re.search(rf"<input:\w+> +{shape}\n", capsys.readouterr().out)
