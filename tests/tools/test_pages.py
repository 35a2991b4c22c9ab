"""The pages in a real browser."""

import shutil

import pytest
from support import Net

playwright = pytest.importorskip("playwright.sync_api")

HOSTILE = "</script><img src=x onerror=alert(1)><!-- {{ 7 * 7 }} &amp;\x1b[2J"
AS_SHOWN = HOSTILE.replace("\x1b", r"\x1b")


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not executable:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser, command, tmp_path):
    """Opens a command's page. Afterwards it must have raised nothing, and asked for nothing but itself."""
    page, file, requests, faults = browser.new_page(color_scheme="light"), tmp_path / "page.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

    def open_page(*arguments):
        assert command(*arguments, "--placement", "all", "--html", file).code == 0
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert (requests, faults) == ([file.as_uri()], [])


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def column(table, index):
    return table.locator(f"tbody td:nth-child({index})").all_text_contents()


def test_explain_draws_the_islands_in_order(visit, saved, split_model):
    cards = visit("explain", saved(split_model()[0])).locator(".island").all_text_contents()
    assert [card[:7] for card in cards] == ["0 · GPU", "1 · CPU", "2 · GPU"]
    assert "LpNormalization has no kernel" in cards[1]


def test_profile_has_a_timeline_and_a_roofline(visit, saved, split_model):
    page = visit("profile", saved(split_model()[0]), "--runs", 2)
    assert region(page, "Chart: Timeline").locator("rect").count() > len(column(region(page, "Kernels"), 1))
    region(page, "Chart: Roofline").locator("circle").hover()
    assert page.get_by_role("tooltip").text_content().startswith("product\nmatmul.")


def test_compare_plots_the_layers(visit, cnn):
    page = visit("compare", cnn.quantized, "--float", cnn.original)
    assert region(page, "Chart: Layers that cost most").locator("rect").count() == 5
    assert region(page, "Chart: Quantization noise along the graph").locator("circle").count() == 2 * 5
    assert region(page, "Chart: Drift along the graph").locator("polyline").count() == 2
    assert page.locator("pre").text_content().startswith("nodes_to_exclude = ['")


def test_figures_sort_by_value_and_not_by_their_text(visit, saved):
    net = Net()
    model = net.model(*(net.q(net.input(net.normal(size))) for size in (200, 3000, 20)))
    table = region(visit("explain", saved(model)), "Tensors that cross")
    ascending = ["20 B", "80 B", "200 B", "800 B", "3 kB", "12 kB"]
    for expected in (ascending, ascending[::-1]):
        table.get_by_role("button", name="size").click()
        assert table.locator("tbody td:last-child").all_text_contents() == expected


def test_light_and_dark(visit, saved, split_model):
    page = visit("explain", saved(split_model()[0]))

    def is_dark():
        colours = page.evaluate("['backgroundColor', 'color'].map((key) => getComputedStyle(document.body)[key])")
        background, ink = (sum(map(int, colour[4:-1].split(","))) for colour in colours)
        return background < ink

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Light or dark").click()
    assert not is_dark()


@pytest.mark.parametrize("tool", ["explain", "profile", "compare"])
def test_names_stay_text(visit, saved, split_model, tool):
    page = visit(tool, saved(split_model(HOSTILE + "1", HOSTILE + "2")[0], "<img src=x>.onnx"))
    assert AS_SHOWN + "2" in page.locator("td").all_text_contents()
    assert page.locator("img").count() == 0 and page.title() == f"{tool} <img src=x>.onnx"


def test_a_large_model_is_filtered_and_sorted_whole_but_drawn_in_part(visit, saved):
    net = Net()
    x = net.qdq(net.input(net.normal(4) * 0))
    for index in range(5000):
        x = net.op("LpNormalization", x, axis=0, name=f"sum {index}")
    page = visit("explain", saved(net.model(x)))
    table = region(page, "Nodes")
    assert page.locator("*").count() < 3000 and "200 of 5002 rows" in table.text_content()
    table.get_by_role("button", name="Show more").click()
    assert len(column(table, 1)) == 400
    table.get_by_role("button", name="node", exact=True).dblclick()
    assert column(table, 1)[:2] == ["sum 4999", "sum 4998"]
    table.get_by_role("searchbox").fill("lpnormalization 4321")
    assert column(table, 1) == ["sum 4321"]
