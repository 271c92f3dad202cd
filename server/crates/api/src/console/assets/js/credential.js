// The key or token that the user signed in with. It is sent in a header and never as a cookie,
// which the browser would attach to other sites' requests and expose to the host's other ports.
//
// All tabs share one identity. A tab's own token is stored under it, so a tab that was suspended
// during a sign-out finds none.

const IDENTITY_KEY = "runlog.identity";
const TOKEN_KEY = "runlog.token";

let identity = localStorage.getItem(IDENTITY_KEY);
/** Read once, so that a tab never acts as another user than the one that it shows. */
let token = sessionStorage.getItem(getTabKey()) ?? localStorage.getItem(TOKEN_KEY);

function getTabKey() {
  return `${TOKEN_KEY}:${identity}`;
}

export function getToken() {
  return token;
}

/**
 * Sends `value` with this tab's requests, without storing it.
 * @param {string | null} value
 */
export function setToken(value) {
  token = value;
}

/**
 * Stores the current token, which the server has accepted as `caller`.
 * @param {import("./types.js").Caller} caller
 * @param {boolean} isPersistent
 */
export function storeToken({ subject, user }, isPersistent) {
  removeStoredToken();
  identity = JSON.stringify([subject, user]);
  if (isPersistent) localStorage.setItem(TOKEN_KEY, token ?? "");
  else sessionStorage.setItem(getTabKey(), token ?? "");
  localStorage.setItem(IDENTITY_KEY, identity);
}

export function removeStoredToken() {
  sessionStorage.removeItem(getTabKey());
  localStorage.removeItem(TOKEN_KEY);
}

export function signOut() {
  removeStoredToken();
  localStorage.removeItem(IDENTITY_KEY);
  location.assign(location.pathname);
}

/** Reloads this tab when another one signs out, or signs in as another user. */
export function watchIdentity() {
  const resetIfChanged = () => {
    if (localStorage.getItem(IDENTITY_KEY) === identity) return;
    sessionStorage.removeItem(getTabKey());
    setToken(null);
    document.body.replaceChildren();
    location.reload();
  };
  addEventListener("storage", resetIfChanged);
  // A page in the back-forward cache receives no `storage` event.
  addEventListener("pageshow", resetIfChanged);
}
