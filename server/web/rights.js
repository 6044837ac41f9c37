// Which buttons to offer. The server checks every request again.

const RIGHTS = ["reader", "contributor", "administrator"];

export const hasRight = (model, right) => RIGHTS.indexOf(model.right) >= RIGHTS.indexOf(right);

export const mayRefresh = (server, model) =>
  hasRight(model, "contributor") && !model.deleted && server.mode !== "query";
