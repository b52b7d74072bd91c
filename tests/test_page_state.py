"""What the page keeps and what it changes, over all actions, in Chromium and in Firefox."""

import pytest
import torch
from torch import nn

import modflow
from tests import browsers
from tests.helpers import torchvision_graph

IN_THE_MIDDLE = "layer4.0.conv2"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request):
    with browsers.opened(request.param) as opened:
        yield opened


@pytest.fixture
def show(tab, tmp_path):
    def open_graph(graph, address=""):
        graph.save(tmp_path / "net.html")
        tab.open((tmp_path / "net.html").as_uri() + address)
        return tab

    yield open_graph
    assert tab.value("errors") == []


@pytest.fixture(scope="module")
def resnet50():
    return torchvision_graph("resnet50")


@pytest.fixture
def at_layer4(show, resnet50):
    """ResNet-50 with all modules open, zoomed in and scrolled to its last stage."""
    tab = show(resnet50)
    tab.click("#open-all")
    tab.press("+")
    tab.value(f"scrollToTile('{IN_THE_MIDDLE}')")
    return tab


def place(tab, name=IN_THE_MIDDLE):
    return pytest.approx(tab.value(f"[camera.zoom * 1000, ...cornerOf('{name}')]"), abs=0.5)


def search(tab, text):
    tab.press("/")
    tab.type(text)
    tab.press("Enter")


def selected(tab):
    return tab.value("namesOf('.tile.selected, .frame.selected')")


def run(tab, actions):
    """Carry out keys, clicks on a `#button`, and the browser's own buttons."""
    for action in actions.split():
        if action == "reload":
            tab.reload()
        elif action in ("back", "forward"):
            tab.travel(-1 if action == "back" else 1)
        else:
            (tab.click if action[0] == "#" else tab.press)(action)


@pytest.mark.parametrize(
    "actions",
    [
        *("#skips", "s", "s s", "#skips back", "s back forward", "s reload", "reload"),
        *("#open-all", "o", "t", "#theme reload", "Escape", "c back", "h back", "s reload back"),
    ],
)
def test_the_place_and_the_zoom_are_kept(at_layer4, actions):
    before = place(at_layer4)
    run(at_layer4, actions)
    assert place(at_layer4).expected == before


@pytest.mark.parametrize(
    "actions", ["c", "#close-all o", "j Backspace", "j Backspace Enter", "j k"]
)
def test_the_zoom_is_kept_and_the_same_stage_stays_in_sight(at_layer4, actions):
    zoom = at_layer4.value("camera.zoom")
    run(at_layer4, actions)
    assert at_layer4.value("camera.zoom") == zoom
    assert any(at_layer4.value("inWindow('.tile[data-name^=layer4]')"))


def test_a_selection_that_is_out_of_sight_does_not_pull_the_view_back(at_layer4):
    search(at_layer4, "layer1.0.conv1")
    at_layer4.value(f"scrollToTile('{IN_THE_MIDDLE}')")
    before = place(at_layer4)
    for action in ("s", "o", "back", "reload"):
        run(at_layer4, action)
        assert place(at_layer4).expected == before and selected(at_layer4) == ["layer1.0.conv1"]


def test_back_keeps_a_place_that_was_reached_afterwards(at_layer4):
    run(at_layer4, "s")
    at_layer4.value("scrollToTile('layer2.0.conv2')")
    before = place(at_layer4, "layer2.0.conv2")
    run(at_layer4, "back")
    assert place(at_layer4, "layer2.0.conv2").expected == before
    assert not at_layer4.value("byId('skips').checked")


def test_back_undoes_a_jump(at_layer4):
    before = place(at_layer4)
    search(at_layer4, "layer1.0.conv1")
    assert at_layer4.value("inWindow('.selected')") == [True]
    run(at_layer4, "back")
    assert place(at_layer4).expected == before


def test_an_opened_module_shows_its_contents_at_the_same_zoom(show, resnet50):
    tab = show(resnet50)
    run(tab, "c f + + + +")
    zoom = tab.value("camera.zoom")
    tab.value("scrollToTile('layer2')")
    for name in ("layer3", "layer3.0"):
        tab.click(f'.tile[data-name="{name}"] .toggle')
        assert tab.value(f"inWindow('.tile[data-name^=\"{name}.\"]')")[0]
        assert tab.value("camera.zoom") == zoom


def test_only_changes_of_the_drawing_are_steps_in_the_history(show, resnet):
    tab = show(resnet)
    at_start = tab.value("namesOf('.tile')")
    run(tab, "c j j j t + f k Escape back")
    assert tab.value("namesOf('.tile')") == at_start
    assert tab.value("document.documentElement.dataset.theme") == "dark"


def test_an_edge_and_the_theme_survive_a_reload(show, resnet):
    tab = show(resnet)
    run(tab, "c t")
    tab.value("clickEdge('layer2', 'layer3')")
    links = tab.value("listedLinks()")
    tab.reload()
    assert tab.value("listedLinks()") == links != {} and tab.value("namesOf('.edge.selected')")
    assert tab.value("document.documentElement.dataset.theme") == "dark"


@pytest.mark.parametrize("address", ["#open=&select=layer2", "#select=layer2&at=x_1&edge=9999-"])
def test_addresses_of_earlier_releases_and_broken_ones_open(show, resnet, address):
    tab = show(resnet, address)
    assert selected(tab) == ["layer2"] and tab.value("inWindow('.selected')") == [True]


class Fan(nn.Module):
    """Sixteen blocks that each read the memory, and whose results are all stacked."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.cross, self.out = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x, memory):
            return self.out(self.own(x) + self.cross(memory))

    class Head(nn.Linear):
        def forward(self, results):
            return super().forward(torch.stack(results))

    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.Linear(4, 4), self.Head(4, 4)
        self.blocks = nn.ModuleList(self.Block() for _ in range(16))

    def forward(self, x):
        memory, results = self.memory(x), []
        for block in self.blocks:
            results.append(x := block(x, memory))
        return self.head(results)


def test_a_line_lists_all_the_connections_that_it_stands_for(show):
    tab = show(modflow.layer_graph(Fan(), (1, 4)))
    run(tab, "o s")

    def each(name, count=16):
        return [f"blocks.{at}.{name}" for at in range(count)]

    tab.value("clickEdge('memory', 'blocks.0.cross')")
    assert tab.value("listedLinks()") == {"From (1)": ["memory"], "To (16)": each("cross")}
    tab.value("clickEdge('blocks.0.own', 'blocks.0.out')")
    assert tab.value("listedLinks()") == {"From (16)": each("own"), "To (16)": each("out")}
    tab.value("clickEdge('blocks.0.out', 'head')")
    assert tab.value("listedLinks()") == {
        "From (1)": ["blocks.15.out"],
        "To (1)": ["head"],
        "From, through skips (15)": each("out", 15),
    }


def test_open_all_never_closes_anything(show, llama):
    tab = show(llama)
    search(tab, "layers[57].mlp")
    run(tab, "Escape")
    before = set(tab.value("namesOf('.tile:not(.closed)')"))
    run(tab, "o")
    assert before < set(tab.value("namesOf('.tile')"))
    assert {"model.layers.57", "model.layers.79"} < set(tab.value("namesOf('.frame')"))


def test_a_large_module_can_be_closed_and_has_a_frame_when_it_is_opened(show, llama):
    tab = show(llama)
    tab.click("#unframed button")
    assert "model" in tab.value("namesOf('.tile.closed')")
    tab.click('.tile[data-name="model"] .toggle')
    run(tab, "Escape reload")
    assert "model" in tab.value("namesOf('.frame')")
    tab.click('.title[data-name="model"] .toggle')
    assert "model" in tab.value("namesOf('.tile.closed')")


def test_the_results_stay_in_reach_and_the_keys_work(show, llama):
    tab = show(llama)
    search(tab, "down_proj")
    run(tab, "Enter n p")
    assert selected(tab) == ["model.layers.1.mlp.down_proj"]
    run(tab, "k")
    assert tab.value("byId('search').value") == "down_proj"
    assert selected(tab) == ["model.layers.1.mlp.up_proj"]
    tab.click("#results button:nth-of-type(5)")
    assert selected(tab) == ["model.layers.4.mlp.down_proj"]
    tab.value("document.querySelector('aside').scrollTop = 2000")
    assert 0 < tab.value("byId('results').getBoundingClientRect().top") < 100
