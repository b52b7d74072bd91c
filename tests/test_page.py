"""The HTML page, clicked in headless Chromium."""

import random
from xml.etree import ElementTree

import pytest
from torch import nn

import modflow
from benchmarks import networks
from modflow.render.picture.arranging import cells, columns, frames, routing, rows
from tests import browsers
from tests.helpers import SIZE, Net, changed_blocks, hostile_graph, torchvision_graph, weightless


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(viewport=browsers.WINDOW, offline=True), []
    page.add_init_script(path=browsers.GEOMETRY)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "blob:")) or trouble.append(request.url),
    )

    def open_graph(graph, **options):
        graph.save(tmp_path / "net.html", **options)
        page.goto((tmp_path / "net.html").as_uri())
        return page

    yield open_graph
    page.close()
    assert trouble == []


def names(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.dataset.name)")


def camera(page):
    return page.evaluate("({...camera})")


def click(page, name, part=""):
    page.click(f'.tile[data-name="{name}"] {part}, .title[data-name="{name}"] {part or ".handle"}')


def selection(page):
    (name,) = names(page, ".selected")
    assert page.inner_text("#details h2") == name
    return name


IN_SIGHT, CROSSED = "selector => inWindow(selector)", "crossedBoxes()"


@pytest.fixture(scope="module")
def graphs(resnet, llama, whisper):
    own = {"unet": networks.UNet(), "yolo": networks.YoloLike()}
    found = {name: modflow.layer_graph(model, (1, 3, 64, 64)) for name, model in own.items()}
    found |= {name: torchvision_graph(name) for name in ("densenet121", "googlenet")}
    rolled = modflow.layer_graph(Net(lambda m, x: m.c(m.b(m.a(m.b(m.a(x)))))), SIZE, roll=True)
    return found | {"resnet": resnet, "llama": llama, "whisper": whisper, "rolled": rolled}


@pytest.mark.parametrize(
    "name", ["resnet", "llama", "whisper", "unet", "yolo", "densenet121", "googlenet", "rolled"]
)
def test_it_opens_on_the_whole_model_and_no_edge_crosses_a_box(show, graphs, name):
    page = show(graphs[name])
    at_start = names(page, ".tile")
    assert all(page.evaluate(IN_SIGHT, ".tile")) and len(at_start) >= 5
    assert page.evaluate("sizeOfNames()") >= 11
    for key in "sco" if name != "densenet121" else "sc":
        assert page.evaluate(CROSSED) == []
        page.keyboard.press(key)
    assert page.evaluate(CROSSED) == []
    page.click("#overview")
    assert page.is_checked("#skips") and all(page.evaluate(IN_SIGHT, ".tile"))
    page.keyboard.press("s")
    page.click("#overview")
    assert names(page, ".tile") == at_start and all(page.evaluate(IN_SIGHT, ".tile"))


def random_nesting(rng):
    """Return a random tree of boxes, and random edges between its tiles' numbers."""
    tiles = []

    def box(depth):
        size = {"width": rng.uniform(20, 300), "height": rng.uniform(10, 50)}
        if depth < 3 and rng.random() < 0.3:
            return size | {"children": [box(depth + 1) for _ in range(rng.randint(1, 5))]}
        tiles.append(size | {"key": len(tiles)})
        return tiles[-1]

    root = {"width": 0, "height": 0, "children": [box(0) for _ in range(rng.randint(2, 12))]}
    pairs = (sorted(rng.sample(range(len(tiles)), 2)) for _ in range(3 * len(tiles) // 2))
    edges = [(*pair, rng.random() < 0.3) for pair in pairs]
    return root, edges + [(len(tiles) - 1, len(tiles) - 2, False)] * (rng.random() < 0.3)


def arranged_in_python(tree, pairs, count):
    """Return the size of the drawing, the corners of all boxes and the points of all edges."""
    boxes, tiles = [], {}

    def cell(box):
        boxes.append(made := cells.Cell(box["width"], box["height"]))
        made.children = [cell(child) for child in box.get("children", ())]
        tiles[box.get("key")] = made
        return made

    root = cell(tree)
    edges = [cells.Edge(tiles[a], tiles[b], is_skip=is_skip) for a, b, is_skip in pairs]
    frames.arrange(root, edges)
    split = columns.Columns(root, 1 if any(edge.loop is root for edge in edges) else count)
    split.place()
    corners = [n for box in boxes[1:] for n in (box.x, box.y, box.width, box.height)]
    points = [n for edge in edges for point in routing.route(edge, split) for n in point]
    return [split.width, split.height, *corners, *points]


def test_the_page_and_the_pictures_are_arranged_alike(show, resnet):
    page = show(resnet)
    gaps = {
        "padding": cells.PADDING,
        "row": cells.ROW_GAP,
        "box": cells.GAP,
        "stem": cells.STEM,
        "slot": cells.SLOT_GAP,
        "mostExtra": frames._MOST_EXTRA_GAP,
        "lane": columns._LANE,
        "widestRow": rows._WIDEST_ROW,
        "costOfALane": columns._COST_OF_A_LANE,
    }
    assert page.evaluate("gaps => Object.keys(Object.assign(GAPS, gaps)).length", gaps) == len(gaps)
    in_the_page = """([root, pairs, count]) => {
      const within = box => (box.children ?? []).flatMap(child => [child, ...within(child)]);
      const boxes = within(root), tiles = boxes.filter(box => !box.children);
      const edges = pairs.map(([a, b, skip]) => ({ source: tiles[a], target: tiles[b], skip }));
      arrange(root, edges, choices => choices[count - 1] ?? choices[0]);
      const corners = boxes.map(box => [box.x, box.y, box.width, box.height]);
      return [root.width, root.height, corners, edges.map(edge => edge.points)].flat(3);
    }"""
    for seed in range(200):
        case = [*random_nesting(random.Random(seed)), seed % 4 + 1]
        assert page.evaluate(in_the_page, case) == pytest.approx(arranged_in_python(*case)), seed


def test_the_check_sees_an_edge_behind_a_box(show, resnet):
    page = show(resnet)
    page.evaluate("document.querySelector('.edge').setAttribute('d', view.edges[0].path + 'v90')")
    assert "conv1" in page.evaluate(CROSSED)


def test_a_click_shows_details_and_lights_up_neighbours(show, resnet):
    page = show(resnet)
    page.click("#open-all")
    page.click("#fit")
    click(page, "layer1.1.conv1")
    assert "kernel_size=(3, 3)" in page.inner_text("#details")
    assert names(page, ".tile.feeds") == resnet.producers("layer1.1.conv1")
    assert names(page, ".tile.fed") == ["layer1.1.bn1"]
    page.click("#details dd.feeds button")
    assert selection(page) == "layer1.0.bn2"


def test_skips_are_counted_and_each_can_be_followed(show, graphs):
    page = show(graphs["unet"])
    page.click("#open-all")
    assert "Left out: 3 skips" in page.inner_text("#left-out") and not names(page, ".edge.skip")
    page.check("#skips")
    page.click("#fit")
    middles = page.evaluate("middlesOf('.edge.skip')")
    starts = set()
    for x, y in middles:
        page.mouse.click(x, y)
        assert page.inner_text("#details h2") == "A skip"
        starts.add(page.inner_text("#details dd.feeds"))
    assert starts == {"down.0.1.1", "down.1.1.1", "down.2.1.1"}


def test_a_module_has_its_own_figures_and_opens_and_closes(show, resnet):
    page = show(resnet)
    page.click("#close-all")
    assert names(page, ".tile") == list(resnet.view(depth=1))
    for key in "jjjjj":
        page.keyboard.press(key)
    assert selection(page) == "layer2" and names(page, ".tile.fed") == ["layer3"]
    assert all(
        fact in page.inner_text("#details") for fact in ("525,568", "1×128×28×28", "411M MACs")
    )
    click(page, "layer3")
    assert selection(page) == "layer3" and "layer3" in names(page, ".tile.closed")
    page.click("#fit")
    page.keyboard.press("Enter")
    assert "layer3.0" in names(page, ".tile.closed") and selection(page) == "layer3"
    click(page, "layer3", ".toggle")
    assert names(page, ".tile") == list(resnet.view(depth=1))


def test_the_selection_stays_in_sight(show, llama):
    page = show(llama)
    page.fill("#search", "layers.57.mlp.down_proj")
    page.press("#search", "Enter")
    page.click("#open-all")
    assert selection(page) == "model.layers.57.mlp.down_proj"
    page.set_viewport_size({"width": 800, "height": 300})
    page.wait_for_function(f"({IN_SIGHT})('.selected')[0]")
    for expected in ("model.layers.57.mlp", "model.layers.57", "model.layers.[0-79]"):
        page.keyboard.press("Backspace")
        assert selection(page) == expected and page.evaluate(IN_SIGHT, ".selected") == [True]
    for key in ("Escape", *["Backspace"] * 3):
        page.keyboard.press(key)
        assert any(page.evaluate(IN_SIGHT, ".tile"))


def test_a_closed_repeat_lights_only_what_is_fed(show, llama, tmp_path):
    page = show(llama)
    assert (tmp_path / "net.html").stat().st_size < 2_000_000
    click(page, "model.layers.0.mlp.down_proj")
    assert names(page, ".tile.fed") == ["model.norm"] and names(page, ".frame.fed") == [
        "model.layers.[0-79]"
    ]
    page.evaluate("document.querySelector('aside').scrollTop = 900")
    click(page, "model.norm")
    assert page.evaluate("document.querySelector('aside').scrollTop") == 0
    sources = page.locator("#details dd.feeds button").all_inner_texts()
    assert (len(sources), sources[0]) == (161, "model.layers.79.mlp.down_proj")


@pytest.mark.parametrize(
    ("text", "count", "first"),
    [
        ("BasicBlock", 8, "layer1.0"),
        ("maxpool", 1, "bn1"),
        ("layer3.1.bn2.running_mean", 1, "layer3.1.bn2"),
        ("layer4[1].conv2", 1, "layer4.1.conv2"),
        ("layer2.1.bn1.run", 2, "layer2.1.bn1"),
        ("model.conv1.weight", 1, "conv1"),
        ("'module.layer2.0.conv1.weight',", 1, "layer2.0.conv1"),
    ],
)
def test_search(show, resnet, text, count, first):
    page = show(resnet)
    page.keyboard.press("/")
    page.keyboard.type(text)
    assert page.inner_text("#matches") == f"{count} found"
    assert page.locator("#results button").count() == count
    page.keyboard.press("Enter")
    assert selection(page) == first
    page.keyboard.press("Escape")
    assert not (
        page.input_value("#search")
        or page.inner_text("#results")
        or names(page, ".match, .selected")
    )


def test_search_finds_repeats_and_never_guesses(show, llama, resnet):
    page = show(llama)

    def found(text):
        page.fill("#search", text)
        return [line.split()[0] for line in page.locator("#results button").all_inner_texts()]

    assert found("model.layers.[0-79]") == found("80 × Llama") == ["model.layers.[0-79]"]
    assert found("layers[5]")[0] == "model.layers.5" and "model.layers.57" not in found("layers[5]")
    assert len(found("down_proj.weight")) == 80
    assert found("model.layers.80.mlp.down_proj") == found("lm_head.bias") == []
    page = show(resnet)
    assert found("layer9.0.conv1.weight") == found("conv1.wrong") == []
    page = show(modflow.layer_graph(weightless("T5EncoderModel"), (1, 8)))
    page.fill("#search", "block[4]")  # Its attention's ops are folded into a layer of block 0.
    page.press("#search", "Enter")
    assert selection(page).startswith("encoder.block.4.")
    assert found("block[4].layer[1]")[0] == "encoder.block.4.layer.1"
    page = show(modflow.layer_graph(nn.Sequential(nn.Sequential(nn.Linear(4, 4))), (1, 4)))
    assert found("model[0][0]") == ["0.0"]


def test_an_empty_graph_opens(show, resnet):
    page = show(resnet.subgraph([]))
    assert "0 layers" in page.inner_text("#title") and not names(page, ".tile")


def test_resizing_does_not_jump_back_to_the_selection(show, resnet):
    page = show(resnet)
    page.keyboard.press("j")
    page.evaluate("zoom(4); keepInSight(view, view.tiles.at(-1))")
    camera = page.evaluate("camera")
    page.evaluate("dispatchEvent(new Event('resize'))")
    assert page.evaluate("camera") == camera


def test_the_address_holds_the_view(show, resnet):
    page = show(resnet)
    at_start = names(page, ".tile")
    page.click("#close-all")
    click(page, "layer2", ".toggle")
    shown = names(page, ".tile")
    page.reload()
    assert names(page, ".tile") == shown and selection(page) == "layer2"
    page.go_back()
    page.wait_for_selector('.tile[data-name="layer2"]')
    page.go_back()
    page.wait_for_function(f"view.tiles.length === {len(at_start)}")
    assert names(page, ".tile") == at_start


def test_pan_zoom_pinch_and_theme(show, resnet):
    page = show(resnet)
    start = camera(page)
    page.mouse.move(4, 300)
    page.mouse.down()
    page.mouse.move(54, 330)
    page.mouse.up()
    assert camera(page)["x"] == pytest.approx(start["x"] + 50)
    page.click("#zoom-in")
    assert camera(page)["zoom"] == pytest.approx(start["zoom"] * 1.25)
    for kind, finger, x in [
        ("pointerdown", 7, 100),
        ("pointerdown", 8, 200),
        ("pointermove", 8, 300),
    ]:
        page.dispatch_event("#canvas", kind, {"pointerId": finger, "clientX": x, "clientY": 300})
    assert camera(page)["zoom"] == pytest.approx(start["zoom"] * 2.5)
    page.keyboard.down("Control")
    page.mouse.move(300, 300)
    page.mouse.wheel(0, 200)
    page.keyboard.up("Control")
    page.wait_for_function(f"camera.zoom < {start['zoom'] * 2}")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    page.keyboard.press("t")
    assert page.evaluate(background) == "rgb(20, 23, 28)"


def test_colours_and_saving_the_view(show, resnet):
    page = show(resnet, color_by="macs")
    page.click("#close-all")
    page.click("#fit")
    assert page.inner_text("#key").split()[0].startswith("macs:") and "462M" in page.inner_text(
        "#key"
    )
    with page.expect_download() as saving:
        page.click("#save")
    picture = ElementTree.parse(saving.value.path()).getroot()
    (tile,) = picture.findall(".//*[@data-name='layer1']")
    assert tile[0].get("fill") == "rgba(240,112,79,1)" and "layer4" in "".join(picture.itertext())


def test_the_saved_picture_has_the_title_and_only_what_is_in_sight(show, resnet):
    page = show(resnet)
    for key in "o++++":
        page.keyboard.press(key)
    page.evaluate("scrollToTile('layer4.0.conv2')")
    with page.expect_download() as saving:
        page.click("#save")
    picture = ElementTree.parse(saving.value.path()).getroot()
    saved = [each.get("data-name") for each in picture.iterfind(".//*[@data-name]")]
    assert "layer4.0.conv2" in saved and "conv1" not in saved and int(picture.get("height")) < 900
    assert next(picture.itertext()) == page.inner_text("#title")


def source_shown(page):
    return page.inner_text("#details dt:text-is('Source') + dd")


def test_the_panel_names_the_line_that_called_a_layer_a_module_or_an_op(show, resnet):
    graph = resnet.view(fold="none")
    op = next(node for node, kind in graph.nodes(data="kind") if kind == "op")
    expected = {name: graph.nodes[name]["source"] for name in ("conv1", op)}
    expected["layer2"] = resnet.view(depth=1).nodes["layer2"]["source"]
    assert len(set(expected.values())) == 3
    page = show(graph)
    for name, source in expected.items():
        page.fill("#search", name)
        page.press("#search", "Enter")
        assert selection(page) == name and source_shown(page) == source and "resnet.py:" in source


def test_a_source_line_stays_text_and_may_be_missing(show):
    graph = modflow.layer_graph(Net(lambda m, x: m.b(m.a(x))), SIZE)
    graph.nodes["a"]["source"], graph.nodes["b"]["source"] = "</script><b>\x1b.py:1", None
    page = show(graph)
    click(page, "a")
    assert source_shown(page) == "</script><b>\\x1b.py:1" and page.locator("b").count() == 0
    click(page, "b")
    assert "Source" not in page.inner_text("#details")


def test_users_text_stays_text(show):
    page = show(hostile_graph())
    page.locator(".tile").nth(1).click()
    assert "</script><script>alert(1)</script>" in page.inner_text("#details h2")
    assert "<b>" in page.locator(".tile title").nth(1).text_content()  # where the name is cut off
    assert (page.locator("script").count(), page.locator("b").count()) == (2, 0)


def test_the_page_of_a_diff_steps_through_the_changes(show):
    page = show(changed_blocks())
    assert names(page, ".tile.changed") == ["1.fc", "4.fc"] and "0" in names(page, ".tile.closed")
    visited = []
    for key in "nnnnnp":
        page.keyboard.press(key)
        visited.append(selection(page))
        assert page.evaluate(IN_SIGHT, ".selected")
    assert visited == ["1.fc", "3.norm", "4.fc", "6", "1.fc", "6"]
    assert page.inner_text("#changes") == "4 of 4" and page.locator(".edge.removed").count() > 1
