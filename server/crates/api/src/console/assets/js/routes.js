// The console's routes. They are URL fragments, so it works under any proxy path prefix.

/** @import { Caller } from "./types.js" */

/** The pages of the navigation bar. Each needs one of its `scopes`, and `g` and `key` opens it. */
export const SECTIONS = [
  { path: "/runs", label: "Runs", key: "r", scopes: ["read"] },
  { path: "/overview", label: "Overview", key: "o", scopes: ["read"] },
  { path: "/inbox", label: "Inbox", key: "i", scopes: ["read", "approve", "admin"] },
  { path: "/agents", label: "Agents", key: "a", scopes: ["read", "define"] },
  { path: "/schedules", label: "Schedules", key: "s", scopes: ["admin"] },
  { path: "/workers", label: "Workers", key: "w", scopes: ["admin"] },
];

/**
 * @param {Caller} caller
 * @param {string[]} scopes
 */
export function hasAnyScope(caller, scopes) {
  return scopes.some((scope) => caller.scopes.includes(scope));
}

/** @param {Caller} caller */
export function listSections(caller) {
  return SECTIONS.filter(({ scopes }) => hasAnyScope(caller, scopes));
}

/** @param {Caller} caller */
export function getHomePath(caller) {
  return (listSections(caller)[0] ?? SECTIONS[0]).path;
}

/**
 * @param {string} id
 * @param {Record<string, string>} [query]
 */
export function buildRunHref(id, query = {}) {
  return buildHref(`/runs/${encodeURIComponent(id)}`, query);
}

/**
 * @param {string} path
 * @param {Record<string, string>} query Empty values are omitted.
 */
export function buildHref(path, query) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#${path}${search.size > 0 ? `?${search}` : ""}`;
}

export function getCurrentRoute() {
  const [path, search] = location.hash.slice(1).split("?", 2);
  return { path, query: new URLSearchParams(search) };
}

/**
 * Stores `changes` in the route's query, so that a reload or a link restores them.
 * @param {Record<string, string>} changes
 */
export function updateQuery(changes) {
  const { path, query } = getCurrentRoute();
  history.replaceState(null, "", buildHref(path, { ...Object.fromEntries(query), ...changes }));
}
