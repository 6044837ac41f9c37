// The page's addresses: #/ and #/models/NAME/TAB.

export const modelLink = (name, tab = "overview") => `#/models/${encodeURIComponent(name)}/${tab}`;

export function currentRoute() {
  const [, section, name, tab] = location.hash.split("/");
  try {
    return section === "models" && name ? { name: decodeURIComponent(name), tab } : {};
  } catch {
    return {}; // A broken percent escape.
  }
}
