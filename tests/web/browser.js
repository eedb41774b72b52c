/**
 * Headless Chromium on the console, and the steps that its scenarios share.
 *
 * CHROMIUM names the browser, if it is not `chromium` on the PATH. CONSOLE_FILES names a folder to take the page's
 * files from, so that a change to them needs no new build.
 */

/** @import { Locator } from "playwright-core" */
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

export const [scenario = "", url = "", ...given] = process.argv.slice(2);
const onPath = (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, "chromium"));
const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
assert(executablePath, "these tests need `chromium` on the PATH, or its path in CHROMIUM");
export const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
export const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
page.setDefaultTimeout(60_000);

const files = process.env.CONSOLE_FILES;
if (files) {
  await page.route(/\/console\/\w+\.\w+$/, (route) =>
    route.fulfill({ path: join(files, route.request().url().split("/").pop() ?? "") }),
  );
}

/** @type {string[]} */
export const complaints = [];
page.on("pageerror", (error) => complaints.push(error.message));
page.on("dialog", (dialog) => complaints.push(`a script ran: ${dialog.message()}`));
page.on("request", (request) => {
  if (new URL(request.url()).origin !== new URL(url).origin) complaints.push(`it fetched ${request.url()}`);
});

/** @type {string[]} The paths of the requests that change something, so far. */
export const changes = [];
page.on("request", (request) => {
  if (request.method() !== "GET") changes.push(new URL(request.url()).pathname.split("/").slice(-2).join("/"));
});

const answers = createInterface({ input: process.stdin })[Symbol.asyncIterator]();

/** @param {string} step Done by the Rust test that started this script, which has the brokers and the services. */
export async function onHost(step) {
  console.log(step);
  await answers.next();
}

/** The topmost one. */
export const dialog = page.locator("dialog").last();
/** @param {string} name */
export const card = (name) => page.getByRole("article", { name, exact: true });
/** @param {string} text */
export const group = (text) => page.locator("#groups li", { hasText: text });

/**
 * @param {string | RegExp} name
 * @param {Locator} within
 */
export const button = (name, within = page.locator("body")) => within.getByRole("button", { name, exact: true });

/** @param {Parameters<typeof button>} which */
export const press = (...which) => button(...which).click();

/**
 * @param {string | RegExp} text
 * @param {Locator} within
 */
export const see = (text, within = page.locator("body")) => within.getByText(text).first().waitFor();

/** @param {Locator} element */
export const focusIsOn = (element) => element.and(page.locator(":focus")).waitFor();

/** @param {string} token */
export async function signIn(token) {
  await page.getByLabel("Admin token").fill(token);
  await press("Sign in");
}

/** Asserts that the page, with any open dialog, suits a phone. */
export async function fitsAPhone() {
  const wide = page.viewportSize();
  await page.setViewportSize({ width: 390, height: 800 });
  const faults = await page.evaluate(() => {
    const all = (/** @type {string} */ selector) => [...document.querySelectorAll(selector)];
    const box = (/** @type {Element} */ element) => element.getBoundingClientRect();
    return [
      ...all("html, dialog, button").filter((it) => it.scrollWidth > it.clientWidth),
      ...all("button, input, select").filter((it) => box(it).height < 44 || box(it).width < 44),
      ...all("h3, .text > b").filter((it) => box(it).height > 30),
    ].map((it) => it.outerHTML.slice(0, 100));
  });
  assert.deepEqual(faults, []);
  if (wide) await page.setViewportSize(wide);
}
