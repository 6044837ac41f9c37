// Keeps a page's data current: the runs every second while one is active, and everything every few seconds.

import * as api from "./api.js";
import { isActive } from "./run.js";

const BUSY_MS = 1000;
const IDLE_MS = 5000;

const outline = (runs) => JSON.stringify(runs.map((run) => [run.model, run.id, run.status]));

/**
 * `findPaths` resolves to a map of names to API paths, which includes `runs` if the user may read them. `onData` gets
 * the answers under the same names.
 */
export function poll(findPaths, onData, onError) {
  let paths = null;
  let data = null;
  let loadedAt = 0;
  let timer = null;
  let latest = 0;

  async function load(everything) {
    const isRecent = !everything && data && Date.now() - loadedAt < IDLE_MS;
    if (!isRecent) paths = await findPaths();
    const { runs: runsPath, ...otherPaths } = paths;
    const runs = runsPath ? await api.get(runsPath) : [];
    if (isRecent && outline(runs) === outline(data.runs)) return { ...data, runs };
    // Read after the runs, so that a run never shows as finished beside the figures from before it.
    const answers = Object.entries(otherPaths).map(async ([name, path]) => [name, await api.get(path)]);
    const others = Object.fromEntries(await Promise.all(answers));
    loadedAt = Date.now();
    return { ...others, runs };
  }

  async function tick(everything) {
    clearTimeout(timer);
    const turn = ++latest;
    let delay = IDLE_MS;
    try {
      if (everything || !document.hidden) {
        const loaded = await load(everything);
        if (turn !== latest) return;
        data = loaded;
        onData(data);
        if (data.runs.some(isActive)) delay = BUSY_MS;
      }
    } catch (error) {
      if (turn !== latest) return;
      onError(error);
    }
    timer = setTimeout(tick, delay, false);
  }

  tick(true);
  return {
    now: () => tick(true),
    stop() {
      latest++;
      clearTimeout(timer);
    },
  };
}
