"""Drives the web page in Chromium: python page.py URL USER PASSWORD [SCREENSHOT_DIR]

The server must hold a refreshed model `shop` with a rolling-window table `sales`, a table `daily` derived from it,
a table named as MARKUP_TABLE, a schedule `hourly`, the measures `revenue` and `orders` (a count), and a role `latest`
that sees the ten sales whose `id` is over 4440.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

MARKUP_TABLE = "<img src=x onerror=alert(1)>"
MARKUP_CELL = "<script>alert(2)</script><img src=x onerror=alert(3)>"
WAIT_SECONDS = 60
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The wrong password and the wrong SQL, which Chromium logs as failed requests.
EXPECTED_ERRORS = re.compile(
    r"/api/login - .* status of 401|/api/models/shop/query - .* status of 400"
)


def program(name):
    return shutil.which(name) or sys.exit(f"{name} is not on PATH")


def start_browser(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [*FLAGS, f"--user-data-dir={profile}"]:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium downloads nothing.
    driver = webdriver.Chrome(
        options=options, service=webdriver.ChromeService(program("chromedriver"))
    )
    viewport = {"width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
    return driver


class Page:
    def __init__(self, driver, screenshots):
        self.driver = driver
        self.screenshots = screenshots

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def until(self, condition, what):
        wait = WebDriverWait(
            self.driver, WAIT_SECONDS, 0.1, [StaleElementReferenceException]
        )
        return wait.until(lambda _: condition(), f"waited in vain for {what}")

    def find(self, selector, text=None):
        """Waits for an element that matches `selector` and, if `text` is given, holds exactly that."""

        def first():
            return next(
                (
                    e
                    for e in self.all(selector)
                    if text in (None, e.get_property("textContent"))
                ),
                None,
            )

        return self.until(first, f"{selector} {text or ''}")

    def fill(self, selector, *keys):
        field = self.find(selector)
        field.clear()
        field.send_keys(*keys)

    def open_tab(self, label):
        self.find(".tabs a", label).click()
        self.find(".tabs a[aria-current]", label)

    def query(self, sql):
        self.fill("textarea", sql, Keys.CONTROL, Keys.ENTER)

    def add_line(self, part, **choices):
        """Adds a grouping or a filter to the form of measures."""
        self.find(f"#{part} > div > button").click()
        line = self.all(f"#{part} .row")[-1]
        for name, text in choices.items():
            control = line.find_element(By.NAME, name)
            if control.tag_name == "select":
                Select(control).select_by_visible_text(text)
            else:
                control.send_keys(text)

    def texts(self, selector):
        return [e.get_property("textContent") for e in self.all(selector)]

    def ask(self, *cells):
        self.find("form button", "Run").click()
        self.until(lambda: self.texts("#result td") == list(cells), f"cells {cells}")

    def assert_no_markup(self):
        assert not self.all("body img, body script"), "text was read as markup"

    def screenshot(self, name):
        if self.screenshots:
            self.screenshots.mkdir(parents=True, exist_ok=True)
            # Where the last click left the pointer, it would highlight a row.
            self.driver.execute_cdp_cmd(
                "Input.dispatchMouseEvent", {"type": "mouseMoved", "x": 0, "y": 0}
            )
            self.driver.save_screenshot(self.screenshots / f"{name}.png")


def check_login(page, user, password):
    page.fill("[name=user]", user)
    page.fill("[name=password]", f"not {password}", Keys.ENTER)
    assert page.find(".login .notice.bad").text
    assert not page.all(".shell"), "a wrong password was accepted"
    page.screenshot("login")
    page.fill("[name=password]", password, Keys.ENTER)
    page.find(".sidebar footer span", user)


def check_model_list(page):
    link = page.find("#models a", "shop")
    page.screenshot("models")
    link.click()
    page.find("h1", "shop")
    assert page.driver.current_url.endswith("#/models/shop/overview")


def check_timeline(page):
    archive = page.find(".timeline[data-key=sales] .partition.archive")
    imported = page.find(".timeline[data-key=sales] .partition.import")
    assert archive.rect["x"] < imported.rect["x"]
    assert archive.value_of_css_property(
        "background-color"
    ) != imported.value_of_css_property("background-color")
    assert "(archive)" in archive.get_attribute("title")
    page.find(".timeline .name", MARKUP_TABLE)
    page.assert_no_markup()
    page.screenshot("overview")


def check_graph(page):
    page.open_tab("Graph")
    sales, daily = (
        page.find(".node[data-key='table:sales']"),
        page.find(".node[data-key='derived:daily']"),
    )
    assert sales.rect["x"] < daily.rect["x"]
    page.find(".node title", f"table {MARKUP_TABLE}")
    page.assert_no_markup()
    daily.click()
    assert "sales" in page.find(".inspector p").text
    page.screenshot("graph")


def check_run_now(page):
    def runs():
        return {run.get_attribute("data-key") for run in page.all(".run")}

    page.open_tab("History")
    before = page.until(runs, "the first refresh in the history")
    page.open_tab("Schedules")
    page.find("tr[data-key=hourly] button", "Run now").click()
    page.screenshot("schedules")
    page.open_tab("History")
    run = f".run[data-key='{min(page.until(lambda: runs() - before, 'a new run'))}']"
    page.find(f"{run} > summary .badge", "succeeded")
    page.find(f"{run} > summary .muted", "schedule hourly")
    page.find(f"{run} > summary").send_keys(Keys.ENTER)
    assert page.find(f"{run} .tree .name", "sales").is_displayed()
    page.find(f"{run} .tree .leaf", "source")
    page.assert_no_markup()
    page.screenshot("history")


def check_sql(page):
    page.open_tab("SQL")
    page.query("SELECT day, sum(amount) AS amount FROM sales GROUP BY day ORDER BY day")
    assert page.find(".chart .trace").get_attribute("d")
    page.find("#result td")
    page.screenshot("sql")

    page.query("SELECT missing_column FROM sales")
    assert "missing_column" in page.find("#query-error").text
    assert not page.all("#result"), "the last result is shown beside an error"

    page.query(f"SELECT '{MARKUP_CELL}' AS \"<img src=x>\", 1 AS n")
    page.find("#result td", MARKUP_CELL)
    page.find(".chart .bar")
    page.assert_no_markup()


def check_measures(page):
    page.open_tab("Measures")
    page.find("#measures label", "orders").click()
    page.add_line("groupings", column="sales.day", period="by month")
    page.find("form button", "Run").click()
    assert page.find(".chart .trace").get_attribute("d")
    assert page.texts("#result th")[0].startswith("month")
    page.find("#measures label", "revenue").click()
    page.find("#groupings button", "Remove").click()

    # As text, 999 would pass too.
    page.add_line("filters", column="sales.id", condition=">", value="4443")
    page.ask("7")
    page.add_line("groupings", column="sales.note")
    page.add_line(
        "filters", column="sales.note", condition="is one of", value="note 1, note 2"
    )
    page.add_line("filters", column="sales.day", condition="is not NULL")
    page.ask("note 1", "1", "note 2", "1")
    page.screenshot("measures")

    page.open_tab("SQL")
    page.open_tab("Measures")
    page.find("#result td", "note 2")
    page.add_line("filters", column="sales.note", value=f"' OR true --{MARKUP_CELL}")
    page.ask()
    page.add_line("groupings", column=f"{MARKUP_TABLE}.one")
    page.find("form button", "Run").click()
    assert "no relationship" in page.find("#query-error").text
    page.assert_no_markup()


def check_restricted(page):
    """Goes on with a token of the role `latest`, and then with the login's again."""
    login = page.driver.execute_script("""return (async () => {
        const login = sessionStorage.getItem("tidemill.token");
        const { post } = await import("./api.js");
        const { token } = await post("models/shop/tokens", { role: "latest" });
        sessionStorage.setItem("tidemill.token", token);
        history.replaceState(null, "", "#/models/shop/history");
        return login;
    })()""")
    page.driver.refresh()
    page.find(".tabs a[aria-current]", "Overview")
    assert page.texts(".tabs a") == ["Overview", "SQL", "Measures"]
    assert page.texts(".figures dt") == ["Refreshed", "Version"]
    page.screenshot("restricted")
    page.open_tab("Measures")
    page.find("#measures label", "orders").click()
    page.ask("797.50", "10")
    page.open_tab("SQL")
    page.query("SELECT min(id) FROM sales")
    page.find("#result td", "4441")
    page.find(".sidebar a", "All models").click()
    page.find("#models a", "shop")
    assert "0" not in page.texts("#models td"), "a hidden size is shown as zero"
    assert not page.all(".notice.bad")
    page.driver.execute_script(
        "sessionStorage.setItem('tidemill.token', arguments[0])", login
    )


def check_logout(page):
    page.find("button", "Log out").click()
    page.find(".login")
    assert page.driver.execute_script("return sessionStorage.length") == 0


def check_console(page):
    errors = [
        entry["message"]
        for entry in page.driver.get_log("browser")
        if entry["level"] == "SEVERE"
    ]
    unexpected = [message for message in errors if not EXPECTED_ERRORS.search(message)]
    assert not unexpected, f"errors in the console: {unexpected}"


def main(url, user, password, screenshots=None):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        start_browser(profile) as driver,
    ):
        page = Page(driver, screenshots and Path(screenshots))
        try:
            driver.get(url)
            check_login(page, user, password)
            check_model_list(page)
            check_timeline(page)
            check_graph(page)
            check_run_now(page)
            check_sql(page)
            check_measures(page)
            check_restricted(page)
            check_console(page)
            # Last, as a poll that is under way may be refused once the token is given up.
            check_logout(page)
        except Exception:
            print(
                page.find("body").text,
                *driver.get_log("browser"),
                sep="\n",
                file=sys.stderr,
            )
            page.screenshot("failure")
            raise


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
