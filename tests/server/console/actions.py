def run(page, sql):
    page.get_by_label("SQL").fill(sql)
    page.keyboard.press("Control+Enter")


def cells(page):
    return page.locator("tbody td")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()
