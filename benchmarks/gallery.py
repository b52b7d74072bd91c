"""Draw the pictures of the README and docs: python -m benchmarks.gallery [--all FOLDER]"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import torchvision
import transformers

import modflow
from benchmarks import networks

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def graphs():
    image, models = (1, 3, 224, 224), torchvision.models
    llama = transformers.LlamaConfig(
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        examples = {
            "resnet50": (models.resnet50(), image),
            "unet": (networks.UNet(), (1, 3, 128, 128)),
            "densenet121": (models.densenet121(), image),
            "inception_v3": (models.inception_v3(init_weights=False), (1, 3, 299, 299)),
            "vit": (models.vit_b_16(), image),
            "whisper": (transformers.WhisperModel(transformers.WhisperConfig()), None),
            "llama": (transformers.LlamaForCausalLM(llama), (1, 128)),
        }
    return {name: modflow.layer_graph(*example) for name, example in examples.items()}


def screenshot(graph, path, search=None, scheme="light"):
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        graph.save(page_file := Path(folder) / "page.html")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 800}, color_scheme=scheme)
        page.goto(page_file.as_uri())
        if search:
            page.fill("#search", search)
            page.press("#search", "Enter")
        page.screenshot(path=path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="every model in every form")
    folder = parser.parse_args().all
    drawn = graphs()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for name, graph in drawn.items():
            for suffix in ("txt", "png", "svg", "pdf", "dot", "mmd", "html"):
                graph.save(folder / f"{name}.{suffix}")
            screenshot(graph, folder / f"{name}-page.png")
        return
    IMAGES.mkdir(exist_ok=True)
    for name in ("llama", "whisper", "vit"):
        drawn[name].save(IMAGES / f"{name}.svg")
    drawn["unet"].view(depth=1, reduce=False).save(IMAGES / "unet.svg")
    drawn["resnet50"].view(depth="auto", open="layer3.0").save(
        IMAGES / "resnet.svg", color_by="macs"
    )
    screenshot(drawn["resnet50"], IMAGES / "page.png", "layer2.0", "dark")


if __name__ == "__main__":
    main()
