// Calls to the server, and the token that they carry.

const TOKEN = "tidemill.token";

/** Fires `expired` when the server no longer takes the token. */
export const loginEvents = new EventTarget();

export const isLoggedIn = () => sessionStorage.getItem(TOKEN) !== null;

export const modelPath = (name) => `models/${encodeURIComponent(name)}`;

async function request(method, path, body) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = {};
  if (token) headers.Authorization = `Bearer ${token}`;
  if (body) headers["Content-Type"] = "application/json";
  // With credentials omitted, a 401 does not open the browser's own password dialog.
  const options = { method, headers, body: body && JSON.stringify(body), credentials: "omit", cache: "no-store" };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response.json();
  if (response.status === 401 && token && token === sessionStorage.getItem(TOKEN)) {
    sessionStorage.removeItem(TOKEN);
    loginEvents.dispatchEvent(new Event("expired"));
  }
  // A proxy's error page is not JSON.
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error ?? `The server answered with status ${response.status}.`);
}

export const get = (path) => request("GET", path);
export const post = (path, body = {}) => request("POST", path, body);
export const put = (path, body) => request("PUT", path, body);

export async function logIn(user, password) {
  const { token } = await post("login", { user, password });
  sessionStorage.setItem(TOKEN, token);
}

export async function logOut() {
  // The token is forgotten here even if the server cannot be told.
  await post("logout").catch(() => {});
  sessionStorage.removeItem(TOKEN);
}
