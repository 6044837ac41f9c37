// A model's schedules, with Run now and Pause.

import * as api from "./api.js";
import { el, patch } from "./dom.js";
import * as format from "./format.js";
import { mayRefresh } from "./rights.js";
import { progressCards } from "./run.js";
import { badge, button, card, empty, notice, table, time } from "./widgets.js";

const willRun = (server, model, schedule) => server.schedules_enabled && model.paused == null && schedule.enabled;

export const nextRunAt = (server, model) =>
  model.schedules
    .filter((schedule) => willRun(server, model, schedule) && schedule.next_at)
    .map((schedule) => schedule.next_at)
    .sort((a, b) => Date.parse(a) - Date.parse(b))[0];

export const pauseNotices = ({ server, model }) => [
  !server.schedules_enabled && notice("warn", "Schedules are turned off on this server."),
  model.paused != null && notice("warn", `Schedules are paused: ${model.paused}`),
];

function schedulesCard({ server, model }, act) {
  const send = (action, body) => () => act(() => api.post(`${api.modelPath(model.name)}/${action}`, body));
  const mayAct = mayRefresh(server, model);
  const state = (schedule) => {
    if (willRun(server, model, schedule)) return badge("on", "good");
    return schedule.enabled ? badge("paused", "warn") : badge("off");
  };
  const next = (schedule) => time(willRun(server, model, schedule) && schedule.next_at, format.NONE);
  const runNow = ({ name }) =>
    button("Run now", send("refresh", { schedule: name }), { "aria-label": `Run now: ${name}` });
  const columns = [
    { title: "Schedule", cell: (schedule) => el("span", { class: "name" }, schedule.name) },
    { title: `Cron (${model.time_zone})`, cell: (schedule) => el("code", {}, schedule.cron) },
    { title: "State", cell: state },
    { title: "Next run", cell: next },
    { title: "Runs as", cell: (schedule) => schedule.run_as ?? format.NONE },
    mayAct && { title: "Action", isNumber: true, cell: runNow },
  ].filter(Boolean);
  const [label, action] = model.paused == null ? ["Pause", "pause"] : ["Resume", "resume"];
  return card(
    "Schedules",
    mayAct && button(label, send(action), { key: "pause" }),
    model.schedules.length > 0
      ? table(columns, model.schedules, (schedule) => schedule.name)
      : empty("The model file has no schedules."),
  );
}

export const schedulesTab = (content, act) => (data) =>
  patch(content, pauseNotices(data), schedulesCard(data, act), progressCards(data, act));
