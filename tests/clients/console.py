"""Uses the console in headless Chromium. Takes a login link, and a file to make once it watches the inbox."""

import pathlib
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE_MS = 50_000


def use(page, link, watching):
    def open_tab(name):
        page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()

    def expect_news(text):
        expect(page.get_by_role("status")).to_contain_text(text)

    page.goto(link)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    page.keyboard.press("2")
    expect(page.get_by_text("No call waits")).to_be_visible()
    watching.touch()

    request = page.get_by_role("article")
    expect(request).to_contain_text("<img src=x onerror=alert(1)>U+202Etxt.exeU+200B")
    expect(request).to_contain_text("Please refund my order")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.keyboard.press("a")
    page.keyboard.press("Enter")
    expect_news("is approved")

    open_tab("Conversations")
    page.get_by_role("link", name="ticket-1").click()
    expect(page.get_by_text("no-wipes")).to_be_visible()
    for _ in range(200):
        if page.get_by_text("allowed", exact=True).count():
            break
        page.reload()
    expect(page.get_by_role("listitem").last).to_contain_text("refundallowed")
    page.get_by_role("listitem").filter(has_text="no-wipes").get_by_text("Details").click()
    page.get_by_role("link", name="What would happen to it now?").first.click()
    expect(page.get_by_text("would be refused")).to_be_visible()

    open_tab("Policies")
    page.get_by_role("link", name="Roll back").click()
    expect(page.locator(".removed")).to_contain_text("no-wipes")
    page.get_by_role("button", name="Roll back to version 1").click()
    expect_news("Version 3 of default is in force on 1 of 1")

    open_tab("Fleet")
    expect(page.get_by_role("main")).to_contain_text("leader")
    expect(page.get_by_role("main")).to_contain_text("default, version 3")

    open_tab("Overview")
    page.get_by_role("button", name="Halt…").click()
    page.get_by_label("Reason").fill("a drill")
    page.get_by_role("button", name="Halt", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("Name what to halt")
    page.get_by_label("Tool").fill("look ")
    page.get_by_role("button", name="Halt", exact=True).click()
    expect_news("Halted tool look")
    expect(page.locator("#halts")).to_contain_text("a drill")

    page.get_by_role("button", name="Halt…").click()
    page.get_by_label("Tenant").fill("acme")
    page.get_by_role("button", name="Halt", exact=True).click()
    page.get_by_role("row").filter(has_text="acme").get_by_role("button", name="Lift").click()
    expect_news("Lifted 1 halt")


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    use(page, sys.argv[1], pathlib.Path(sys.argv[2]))
    assert not faults, faults
