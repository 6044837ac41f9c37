// A model's state in a word or two.

import * as format from "./format.js";
import { badge } from "./widgets.js";

/** The most pressing state comes first. */
export function states(model) {
  if (model.deleted) return [{ text: "deleted", tone: "plain" }];
  const limit = model.stale_after_seconds;
  const title = limit == null ? null : `Stale after ${format.duration(limit)} without a refresh`;
  return [
    model.last_status === "failed" && { text: "last run failed", tone: "bad" },
    model.is_stale && { text: "stale", tone: "warn", title },
    model.paused != null && { text: "paused", tone: "warn", title: model.paused },
    !model.refreshed_at && { text: "never refreshed", tone: "plain" },
    model.refreshed_at && !model.is_stale && { text: "fresh", tone: "good", title },
    model.checked_out_by && { text: `checked out by ${model.checked_out_by}`, tone: "plain" },
  ].filter(Boolean);
}

export const stateBadges = (model) => states(model).map(({ text, tone, title }) => badge(text, tone, title));
