// The entry point: shows the login form, or the page that the address names.

import * as api from "./api.js";
import { el, patch } from "./dom.js";
import { loginForm } from "./login.js";
import { forgetQuestions } from "./measures.js";
import { modelPage } from "./model.js";
import { modelsPage } from "./models.js";
import { poll } from "./poller.js";
import { currentRoute } from "./routes.js";
import { sidebar } from "./sidebar.js";
import { forgetQueries } from "./sql.js";
import { button, notice } from "./widgets.js";

const root = document.getElementById("app");
const side = el("aside", { class: "sidebar" });
const alerts = el("div", { class: "alerts", role: "alert" });
const header = el("header", { class: "page-header" });
const content = el("div", { class: "content" });
const shell = el("div", { class: "shell" }, side, el("main", {}, alerts, header, content));

const errors = { load: null, action: null };
let poller = null;
let isActing = false;

function setError(kind, message) {
  errors[kind] = message;
  const dismiss = button("Dismiss", () => setError("action", null));
  patch(
    alerts,
    errors.load && notice("bad", errors.load),
    errors.action && notice("bad", [el("span", {}, errors.action), dismiss]),
  );
}

/** Sends what a button asks for, then shows its effect. */
async function act(send) {
  if (isActing) return; // A double click must not queue two runs.
  isActing = true;
  const message = await send().then(() => null, (error) => error.message);
  setError("action", message);
  await poller?.now();
  isActing = false;
}

function showLogin(message) {
  poller?.stop();
  poller = null;
  // The next user must see nothing of this one's.
  for (const part of [side, header, content]) part.replaceChildren();
  forgetQueries();
  forgetQuestions();
  document.title = "Log in · tidemill";
  root.replaceChildren(loginForm(message, show));
  root.querySelector("input").focus();
}

async function logOut() {
  poller?.stop();
  await api.logOut();
  showLogin(null);
}

function show() {
  if (!api.isLoggedIn()) return showLogin(null);
  const route = currentRoute();
  const page = route.name ? modelPage(route, content, act) : modelsPage(content, act);
  if (!shell.isConnected) root.replaceChildren(shell);
  document.title = `${route.name ?? "Models"} · tidemill`;
  // Between one model's tabs the header stays, and keeps the keyboard's focus.
  if (header.querySelector("h1")?.textContent !== route.name) header.replaceChildren();
  content.replaceChildren();
  errors.load = null;
  setError("action", null);
  poller?.stop();
  poller = poll(
    async () => ({ server: "server", models: "models", ...(await page.paths()) }),
    (data) => {
      setError("load", null);
      patch(side, sidebar(data, route, logOut));
      patch(header, page.header(data));
      page.draw(data);
    },
    (error) => {
      setError("load", error.message);
      if (!side.hasChildNodes()) patch(side, sidebar({ models: [] }, route, logOut));
    },
  );
}

api.loginEvents.addEventListener("expired", () => {
  showLogin("Your login has expired.");
});
window.addEventListener("hashchange", show);
document.addEventListener("visibilitychange", () => document.hidden || poller?.now());
show();
