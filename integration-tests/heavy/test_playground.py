"""The playground in headless Chromium. LORAX_SCREENSHOT=docs/playground.png also takes the README's picture."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from ..harness import wait_for

BASE, PIRATE, JSON = "__base_model__", "./examples/adapters/pirate", "./examples/adapters/json"
QUESTION = "What is the capital of Japan?"
MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "there is no chromium; `make test-heavy` installs it"
    with sync_playwright() as playwright:
        # Only the server under test can be reached, whatever the page or the browser may try.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def visit(browser, smol):
    """Opens the page as a new visitor. No test may cause a script error, a CSP report or a request to another host."""
    contexts, faults = [], []

    def visit(columns=None, key=smol.api_key, path="/ui", **options):
        contexts.append(
            browser.new_context(viewport={"width": 1200, "height": 570}, reduced_motion="reduce", **options)
        )
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: it.type == "error" and "Failed to load" not in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(smol.url + "/") or faults.append(it.url))
        if columns:
            page.add_init_script(f"localStorage['lorax.columns.{smol.model}'] ??= {json.dumps(json.dumps(columns))}")
        page.goto(smol.url + path)
        if key:
            page.get_by_role("dialog").get_by_role("textbox").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#health")).to_have_text("Ready")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


def ask(page, prompt, tokens):
    page.get_by_label("Max tokens").fill(str(tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Run").click()


def finish(page):
    expect(page.locator("#announcement")).to_contain_text("Finished")


def add(page, adapter):
    page.get_by_label("Find an adapter").fill(adapter)
    page.keyboard.press("Enter")


def copies(smol, *names):
    for name in names:
        shutil.copytree(smol.folder / PIRATE, smol.folder / name)
    return list(names)


def test_one_prompt_is_answered_side_by_side_by_keyboard_alone(visit, smol):
    page = visit([BASE], key=None)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("refused that key")).to_be_visible()
    page.keyboard.type(f"{smol.api_key}\n")
    expect(page.get_by_role("dialog")).to_be_hidden()

    page.keyboard.type(QUESTION)
    for name in ("json", "pirate"):
        box = page.get_by_role("checkbox", name=re.compile(f"^{name} "))
        assert any(page.keyboard.press("Tab") or box.evaluate("it => it.matches(':focus')") for _ in range(20))
        page.keyboard.press("Space")
    page.keyboard.press("Control+Enter")
    finish(page)

    columns = page.get_by_role("article").all()
    assert len({column.bounding_box()["y"] for column in columns}) == 1
    for column, adapter in zip(columns, [BASE, JSON, PIRATE], strict=True):
        answer = smol.generate(QUESTION, adapter_id=adapter, apply_chat_template=True, max_new_tokens=128)
        assert column.locator(".output").text_content() == answer["generated_text"]
        first, rate, count = column.locator("dd").all_text_contents()
        assert re.fullmatch(r"[\d.]+ m?s", first) and float(rate) > 0
        assert int(count) == answer["details"]["generated_tokens"]
    assert columns[2].locator(".output").text_content().startswith("Arr")

    listed = {it["id"]: it for it in smol.http.get("/adapters").json()["adapters"]}[PIRATE]
    row = page.get_by_role("listitem").filter(has_text="pirate")
    expect(row.locator(".facts")).to_have_text(f"rank 4 · {round(listed['bytes'] / 2**20, 1):g} MiB")
    expect(row.locator(".tier")).to_have_text("device")
    expect(page.locator(f"#pool-shares [title^='{PIRATE}:']")).to_be_visible()
    expect(page.locator("#load")).to_have_text("idle")
    assert smol.api_key not in page.evaluate("JSON.stringify(localStorage) + location.href")
    if picture := os.environ.get("LORAX_SCREENSHOT"):
        page.get_by_label("Prompt").focus()
        page.screenshot(path=picture, animations="disabled")

    page.reload()
    expect(page.get_by_role("article")).to_have_count(3)
    expect(page.get_by_label("Prompt")).to_have_value(QUESTION)


def test_a_reply_goes_on_from_each_columns_own_answer_and_reasoning_is_apart(visit, smol):
    [thinker] = copies(smol, "./thinker")
    template = "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content }}<|im_end|>\n{% endfor %}"
    template += "<|im_start|>assistant\n<think>"
    (smol.folder / thinker / "chat_template.jinja").write_text(template)
    page, sent = visit([BASE, thinker]), []
    page.on("request", lambda it: it.url.endswith("/chat/completions") and sent.append(it.post_data_json))
    ask(page, QUESTION, 6)
    finish(page)
    base, thinking = page.get_by_role("article").all()
    answer, thought = base.locator(".output").text_content(), thinking.locator(".reasoning").text_content()
    assert answer and thought and not thinking.locator(".output").text_content()
    expect(base.locator(".thought")).to_be_hidden()

    page.get_by_label("Prompt").fill("And of Peru?")
    page.get_by_role("button", name="Reply").click()
    expect(base.locator(".question")).to_have_text("And of Peru?")
    finish(page)
    histories = {request["model"]: request["messages"] for request in sent[2:]}
    assert [message["content"] for message in histories[BASE]] == [QUESTION, answer, "And of Peru?"]
    assert histories[thinker][1] == {"role": "assistant", "content": "", "reasoning": thought}
    expect(base.locator(".answered")).to_have_text(answer)

    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    ask(page, QUESTION, 1)
    finish(page)
    assert len(sent[-1]["messages"]) == 1


def test_markup_in_names_output_and_errors_stays_text(visit, smol):
    """With the policy off, so that it is the page that keeps them so."""
    [adapter] = copies(smol, f"./{MARKUP}")
    page = visit([BASE], bypass_csp=True)
    add(page, adapter)
    add(page, f"{adapter}-absent")
    page.get_by_label("Chat template").uncheck()
    ask(page, f"{MARKUP}\n" * 4, 32)
    finish(page)

    base, named, absent = page.get_by_role("article").all()
    expect(base.locator(".output")).to_contain_text(MARKUP)
    expect(named.locator(".id")).to_have_text(adapter)
    expect(named).to_have_attribute("data-state", "done")
    expect(absent.get_by_role("alert")).to_contain_text("<script>")
    expect(page.get_by_role("listitem").filter(has_text="<img src=x").filter(has_text="device")).to_have_count(1)
    assert page.locator("body script, main img, aside img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_policy_stops_markup_and_other_hosts(browser, smol):
    page = browser.new_page()
    page.goto(f"{smol.url}/ui")
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    other_origin = smol.url.replace("127.0.0.1", "localhost")
    refused = """url => new Promise(resolve => {
        document.onsecuritypolicyviolation = it => it.blockedURI.startsWith(url) && resolve(it.effectiveDirective);
        setTimeout(resolve, 30_000);
        fetch(url).catch(() => {});
    })"""
    assert page.evaluate(refused, other_origin) == "connect-src"
    page.close()


def test_the_pool_stays_live_under_more_streams_than_connections_and_stop_cancels_them(visit, smol):
    page = visit([BASE, *copies(smol, *(f"./copy-{number}" for number in range(7)))])
    page.get_by_label("Chat template").uncheck()
    ask(page, "1, 2, 3, 4, 5, 6, 7, 8,", 4000)
    expect(page.locator("[data-state=streaming]")).to_have_count(5)
    expect(page.locator("[data-state=queued]")).to_have_count(3)
    expect(page.locator("#load")).to_have_text("5 running")
    expect(page.locator("dd[data-holds=kv]")).to_contain_text("MiB")

    page.get_by_role("button", name="Remove copy-0").click()
    expect(page.locator("[data-state=queued]")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.locator("[data-state=stopped]")).to_have_count(7)
    expect(page.locator(".output").first).to_contain_text("9")
    wait_for(lambda: smol.metric("lorax_batch_current_size") == 0, 30)

    ask(page, "1, 2, 3,", 4000)
    page.get_by_role("button", name="Stop").click()
    ask(page, "1, 2, 3,", 2)
    expect(page.locator("[data-state=done] .count")).to_have_text(["2"] * 7)


def test_the_api_docs_need_no_other_host_and_no_key(visit, smol):
    page = visit(path="/docs", key=None)
    paths = smol.http.get("/api-doc/openapi.json").json()["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
    page.locator("[data-path='/generate']").click()
    expect(page.locator(".opblock-body")).to_contain_text("inputs")


def test_a_lost_server_is_shown_and_found_again(visit):
    page = visit([BASE])
    page.context.set_offline(True)
    ask(page, QUESTION, 2)
    expect(page.get_by_role("article").get_by_role("alert")).to_contain_text("connection")
    expect(page.locator("#health")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Ready")


def test_a_long_list_can_be_searched_and_tells_like_names_apart(visit, smol):
    page = visit([BASE])
    entry = {"version": "v", "rank": 8, "bytes": 2**20, "tier": "disk"}
    listed = {"adapters": [entry | {"id": f"run-{number}/final"} for number in range(3000)]}
    page.route("**/adapters", lambda route: route.fulfill(json=listed))
    expect(page.locator("#adapters-hint")).to_contain_text("2900 more")
    page.get_by_label("Find an adapter").fill("RUN-299")
    expect(page.get_by_role("listitem")).to_have_count(1 + 11)
    page.get_by_role("checkbox", name="run-2999/final").check()
    expect(page.get_by_role("article").last.locator(".id")).to_have_text("run-2999/final")


def test_a_first_visit_shows_the_base_and_adapters_but_no_merge(visit, smol):
    smol.generate("1", merged_adapters={"ids": [JSON, JSON], "weights": [1, 1]}, max_new_tokens=1)
    page = visit()
    expect(page.get_by_role("checkbox", name="merge")).to_be_disabled()
    base, *adapters = page.locator("article .id").all_text_contents()
    assert base == smol.model and 2 <= len(adapters) <= 3 and f"{JSON},{JSON}" not in adapters


def test_a_copied_command_gives_the_same_answer(visit, smol):
    page = visit([PIRATE], permissions=["clipboard-read", "clipboard-write"])
    ask(page, 'What\'s "$HOME"?', 6)
    finish(page)
    page.get_by_role("button", name="curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert smol.api_key not in command
    answer = subprocess.check_output(command, shell=True, env=os.environ | {"API_KEY": smol.api_key})
    assert json.loads(answer)["choices"][0]["message"]["content"] == page.locator(".output").text_content()


@pytest.mark.parametrize(("system", "path"), [("light", "/ui"), ("dark", "/ui/")])
def test_the_theme_follows_the_system_until_one_is_chosen(visit, system, path):
    def shown():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return "light" if int(re.search(r"\d+", colour)[0]) > 128 else "dark"

    page = visit(path=path, color_scheme=system)
    assert shown() == system
    for chosen in ("light", "dark"):
        page.get_by_role("button", name="Theme").click()
        page.reload()
        assert shown() == chosen
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
