// The list of models and the user's corner, beside every page.

import { el } from "./dom.js";
import * as format from "./format.js";
import { states } from "./freshness.js";
import { modelLink } from "./routes.js";
import { button, logo } from "./widgets.js";

function modelItem(model, route) {
  const [{ text, tone }] = states(model);
  return el(
    "a",
    { key: model.name, href: modelLink(model.name), "aria-current": model.name === route.name && "page" },
    el("span", { class: `dot ${tone}`, role: "img", "aria-label": text, title: text }),
    el("span", { class: "clip" }, model.name),
  );
}

function serverFacts(server) {
  const memory = `${format.bytes(server.memory_used_bytes)} of ${format.bytes(server.memory_bytes)}`;
  return [
    el("label", {}, `Memory: ${memory}`, el("progress", { max: server.memory_bytes, value: server.memory_used_bytes })),
    server.mode !== "both" && el("p", {}, `This node is in ${server.mode} mode.`),
  ];
}

export function sidebar({ server, models }, route, logOut) {
  return [
    el("a", { class: "brand", href: "#/" }, logo(), "tidemill"),
    el(
      "nav",
      { "aria-label": "Models" },
      el("a", { href: "#/", "aria-current": !route.name && "page" }, "All models"),
      models.filter((model) => !model.deleted).map((model) => modelItem(model, route)),
    ),
    el(
      "footer",
      {},
      server && serverFacts(server),
      el("div", { class: "spread" }, el("span", { class: "clip" }, server?.user), button("Log out", logOut)),
    ),
  ];
}
