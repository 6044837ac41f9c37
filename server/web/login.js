// The login form.

import { logIn } from "./api.js";
import { el, patch } from "./dom.js";
import { logo, notice } from "./widgets.js";

export function loginForm(message, onLogin) {
  const user = el("input", { name: "user", autocomplete: "username", autocapitalize: "none", required: true });
  const password = el("input", { name: "password", type: "password", autocomplete: "current-password" });
  const problem = el("div", { role: "alert" }, message && notice("warn", message));
  const submit = el("button", { class: "primary" }, "Log in");

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await logIn(user.value, password.value);
      onLogin();
    } catch (error) {
      patch(problem, notice("bad", error.message));
      password.select();
    }
    submit.disabled = false;
  }

  const fields = [el("label", {}, "User", user), el("label", {}, "Password", password)];
  const title = el("h1", { class: "brand" }, logo(), "tidemill");
  return el("main", { class: "login" }, el("form", { class: "card", onsubmit }, title, fields, problem, submit));
}
