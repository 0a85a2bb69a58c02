"""The page in headless Chromium. Any console message, error or request fails a test."""

import linecache
import shutil

import numpy as np
import pytest
import torch
from explained_programs import (
    Tapering,
    dense_layers,
    layers_report,
    masked_layers,
    mlp_plan,
    standardise_report,
)

import axloom

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect

BROWSERS = "chromium", "chromium-browser", "google-chrome"
CHOSEN_NODE = ".node[aria-current=true]"
MARKED_LINES = ".line[aria-current=true]"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip(f"there is no browser: none of {', '.join(BROWSERS)} is on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """It takes a report, a plan, or the text of a page."""
    page, path = browser.new_page(viewport={"width": 1400, "height": 900}), tmp_path / "page.html"
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))

    def opened(shown):
        if isinstance(shown, str):
            path.write_text(f'<meta charset="utf-8">{shown}', encoding="utf-8")
        else:
            shown.save(path)
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert not complaints


@pytest.fixture(scope="module")
def report():
    return standardise_report()


def test_a_layer_that_stays_wider_leads_to_its_line(visit, fresh_torch):
    page = visit(axloom.explain(Tapering(), torch.ones(8, 64), precision="int8"))
    page.get_by_role("tab", name="Precision").click()
    expect(page.locator(".notes")).to_contain_text("2 layers in int8, 1 layer in float32")
    page.locator(".notes .quoted").click()
    expect(page.locator(MARKED_LINES)).to_contain_text("self.head(hidden)")


def test_lines_and_kernels_lead_to_each_other(visit, report):
    page = visit(report)
    page.locator("button.line", has_text="centred = x - mean").click()
    expect(page.locator(CHOSEN_NODE)).to_contain_text("subtract")
    expect(page.locator(".details h2")).to_contain_text("Kernel 2")
    page.locator(".node.fallback").click()
    expect(page.locator(MARKED_LINES)).to_contain_text("np.unwrap")
    expect(page.locator(".details")).to_contain_text(report.fallbacks[0].reason.replace("`", ""))


def test_a_boundary_says_why_and_marks_both_lines(visit, report):
    page = visit(report)
    page.locator(".edge-label").click()
    expect(page.locator(".details")).to_contain_text(report.boundaries[0].reason.replace("`", ""))
    expect(page.locator(MARKED_LINES)).to_contain_text(["x.mean(0)", "x - mean"])


def test_a_kernel_has_each_form_of_its_code(visit, report):
    page, texts = visit(report), {}
    for form in ("Operations", "Separate", "Inlined", "Compacted", "Assembly"):
        page.get_by_role("tab", name=form).click()
        texts[form] = page.locator("pre.code").inner_text()
    assert "sum over" in texts["Operations"] and "vectorize" in texts["Compacted"]
    assert "kernel:" in texts["Assembly"]
    page.get_by_role("tab", name="Buffers").click()
    expect(page.locator(".buffers")).to_contain_text("12.5 MiB")


def test_stepping_through_the_stages(visit, report):
    page = visit(report)
    page.get_by_role("tab", name="Stages").click()
    page.locator("button.line", has_text="centred = x - mean").click()
    names = [line[3:].partition(":")[0] for line in report.dump().splitlines() if line[:2] == "=="]
    counts, refusals = [], 0
    for number, name in enumerate(names, 1):
        assert page.locator(".caption b").text_content() == f"{number}. {name}"
        counts.append(page.locator(".node").count())
        refusals += page.locator(".edge-label").count()
        page.keyboard.press("]")
    assert counts[0] > counts[-1] and refusals > page.locator(".edge-label").count()
    expect(page.locator(".details")).to_contain_text(report.boundaries[0].reason.replace("`", ""))
    expect(page.locator(".node.related")).to_contain_text("subtract")
    page.get_by_role("button", name="Previous stage").click()
    expect(page.locator(".caption")).to_contain_text(names[-2])


def test_layers_fold_and_open_by_keyboard(visit):
    page = visit(layers_report())
    expect(page.locator(".node")).to_have_count(4)
    for _ in range(4):  # The theme, the source, the views, the graph.
        page.keyboard.press("Tab")
    expect(page.locator(CHOSEN_NODE)).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(page.locator(":focus")).to_have_text("×12")  # noqa: RUF001
    page.keyboard.press("Enter")
    expect(page.locator(".node")).to_have_count(26)
    page.keyboard.press("End")
    expect(page.locator(".details h2")).to_contain_text("Kernel 26")
    expect(page.locator(MARKED_LINES)).to_contain_text("x.sum()")
    page.keyboard.press("2")
    expect(page.get_by_role("tab", name="Stages")).to_be_focused()


def test_a_large_graph_has_no_nodes_over_each_other(visit):
    page = visit(layers_report(count=100))
    page.locator(".fold-toggle").click()
    spans = page.locator(".node").evaluate_all(
        "nodes => nodes.map(node => [node.offsetTop, node.offsetTop + node.offsetHeight])"
    )
    assert len(spans) == 202 and all(a[1] < b[0] for a, b in zip(spans, spans[1:]))  # noqa: RUF007


def test_a_kernel_that_all_read_marks_its_readers_in_place_of_edges(visit):
    page = visit(axloom.explain(masked_layers, np.ones((16, 8)), np.ones(8)))
    expect(page.locator(".node")).to_have_count(11)
    expect(page.locator(".edge")).to_have_count(10)
    expect(page.locator(".node.linked")).to_have_count(9)
    expect(page.locator(".card-title").first).to_contain_text("To kernel 2")


def test_a_crowded_graph_shortens_the_labels_of_its_long_edges(visit):
    page = visit(axloom.explain(dense_layers, np.ones(64)))
    expect(page.locator(".edge-label", has_text="barrier")).to_have_count(6)
    page.locator(".edge-label", has_text="?").first.click()
    expect(page.locator(".details")).to_contain_text("axloom.barrier stands between")


def test_panes_can_be_resized_and_long_lines_wrap(visit, report):
    page = visit(report)
    source = page.locator(".source")
    page.get_by_role("separator", name="source").hover()
    page.mouse.down()
    page.mouse.move(280, 400)
    page.mouse.up()
    assert source.evaluate("pane => [pane.offsetWidth, pane.scrollWidth]") == [280, 280]
    page.keyboard.press("ArrowRight")
    assert source.evaluate("pane => pane.offsetWidth") > 280


def test_a_profile_is_sorted_and_plotted(visit, known_roofline):
    report = layers_report(profile=True)
    page = visit(report)
    page.keyboard.press("3")
    shares = page.locator(".row .meter").evaluate_all(
        "meters => meters.map(meter => Number(meter.style.getPropertyValue('--share')))"
    )
    assert len(shares) == 4 and shares == sorted(shares, reverse=True)
    expect(page.locator(".roofline")).to_contain_text("copy 20 GB/s")
    expect(page.locator(".point")).to_have_count(4)
    page.locator(".row", has_text="tanh").click()
    expect(page.locator(".point.chosen text")).to_have_text("3")
    expect(page.locator(MARKED_LINES)).to_contain_text("np.tanh")


def test_a_plan_shows_what_each_of_512_devices_holds(visit):
    page = visit(mlp_plan(data=64, model=8, rows=190))
    expect(page.locator(".mesh .shard")).to_have_count(512)
    page.locator("button.line", has_text="x @ up").click()
    page.get_by_role("application").focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".mesh figcaption")).to_have_text("Rank 17 data 2, model 1")
    expect(page.locator(".tensor figcaption")).to_contain_text("[6:9, 4:8]")
    page.locator(".mesh .shard").last.hover()
    expect(page.locator(".tensor figcaption")).to_contain_text("[189:190, 28:32]")

    page.get_by_role("tab", name="Collectives").click()
    expect(page.locator(".details")).to_contain_text('an axis that "up" cuts')
    expect(page.locator(".mesh .shard:not(.apart)")).to_have_count(8)
    page.get_by_role("tab", name="Tensors").click()
    page.get_by_role("searchbox").fill("down")
    expect(page.locator(".row")).to_have_count(1)


def test_a_plan_shows_the_ranges_of_segments_and_halos(visit):
    def fused(x, w):
        a, b = np.split(x @ w, [8], 1)
        return a.sum(1) * b.sum(1)

    def smooth(u):
        return u[:-2] + u[1:-1] + u[2:]

    mesh, w = axloom.Mesh(m=2), np.ones((4, 12))
    page = visit(axloom.plan(fused, np.ones((3, 4)), w, mesh=mesh, shardings={"w": (None, "m")}))
    assert "[:, 0:4 + 8:10]" in page.locator("figure.tensor").inner_text()
    page = visit(axloom.plan(smooth, w.T.copy(), mesh=mesh, shardings={"u": ("m", None)}))
    page.get_by_role("tab", name="Collectives").click()
    assert "[0:7, :]" in page.locator("figure.tensor").last.inner_text()
    assert page.locator("figure.tensor").last.locator("g.held rect").count() == 2


def test_a_line_of_a_plan_leads_to_its_result_and_not_to_a_gradient(visit, fresh_torch):
    def project(x, weight):
        return x @ weight

    x, weight = torch.ones(8, 4), torch.ones(4, 6, requires_grad=True)
    mesh, rows = axloom.Mesh(data=2), {"x": ("data", None)}
    page = visit(axloom.plan(project, x, weight, mesh=mesh, shardings=rows, backward=True))
    expect(page.locator(".rows h3").last).to_have_text("Computed in the backward pass")
    page.locator("button.line", has_text="x @ weight").click()
    expect(page.locator(".details h2")).to_contain_text("float32[8, 6]")


def test_a_script_in_a_comment_is_shown_as_text(visit, report):
    page = visit(report)
    expect(page.locator(".source")).to_contain_text('# <script>document.title = "broken"</script>')
    assert page.title().startswith("standardise")


def test_names_and_source_stay_text(visit, monkeypatch):
    text = "</script><!--<img src=x>\"'&amp;{data}`\u2028\ud800"
    lines = ["def f(x):\n", f"    return x.sum(0)  # {text}\n"]
    file = f"{text.replace('/', '')}.py"
    monkeypatch.setitem(linecache.cache, file, (0, None, lines, file))
    exec(compile("def f(x):\n    return x.sum(0)", "f", "exec"), names := {})
    (function := names["f"]).__code__ = names["f"].__code__.replace(co_filename=file)
    function.__name__ = text

    def holds(page, selector, wanted):
        """By code unit, since a lone surrogate would not survive the trip."""
        check = "(element, units) => element.textContent.includes(String.fromCharCode(...units))"
        return page.locator(selector).evaluate(check, list(map(ord, wanted)))

    page = visit(axloom.explain(function, np.ones((4, 4))))
    assert holds(page, "h1", text) and holds(page, "button.line", text)
    assert holds(page, ".file h2", file) and not page.locator("img").count()
    mesh = axloom.Mesh(**{text: 2})
    page = visit(axloom.plan(function, np.ones((4, 4)), mesh=mesh, shardings={"x": (text, None)}))
    assert holds(page, ".mesh figcaption", text) and not page.locator("img").count()


def test_a_report_and_a_plan_share_a_notebook(visit, report):
    page = visit(report._repr_html_() + mlp_plan(data=2, model=4)._repr_html_())
    first, second = (page.frame_locator("iframe").nth(number) for number in range(2))
    first.locator(".node.fallback").click()
    expect(first.locator(".details h2")).to_contain_text("unwrap")
    expect(second.locator(".mesh .shard")).to_have_count(8)


def test_a_graph_that_loads_hidden_is_laid_out_when_it_appears(visit, report):
    page = visit(f"<div hidden>{report._repr_html_()}</div>")
    page.locator("div").evaluate("output => output.hidden = false")
    label = page.frame_locator("iframe").locator(".edge-label")
    expect(label).to_have_css("height", "18px")


def test_a_call_with_nothing_to_compile(visit):
    page = visit(axloom.explain(lambda x: None, np.ones(2)))
    expect(page.locator(".view")).to_contain_text("no array operation")


def test_it_follows_the_systems_theme_until_told_otherwise(visit, report):
    page = visit(report)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_role("button", name="Light or dark").click()
    assert background() == light
