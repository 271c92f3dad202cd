// The sign-in form, for a key or a token.

import { ApiError, callRpc } from "../api.js";
import { setToken, storeToken } from "../credential.js";
import { Action } from "../ui/action.js";
import { createField } from "../ui/dialog.js";
import { h } from "../ui/dom.js";
import { formatError } from "../ui/notices.js";

/**
 * @param {boolean} hasExpired Whether the user was signed in until now.
 * @param {(caller: import("../types.js").Caller) => void} onSignIn
 */
export function renderSignInPage(hasExpired, onSignIn) {
  // With no name, its value would not reach a URL even if the browser did submit the form.
  const secret = h("input", {
    type: "password",
    required: true,
    pattern: " *[!-~]+ *",
    autocomplete: "current-password",
    placeholder: "rlk_…",
  });
  const [persistCheckbox, action] = [h("input", { type: "checkbox" }), new Action()];
  const submitButton = h("button.primary", "Sign in");
  if (hasExpired) action.show("Your key or token is no longer accepted.", "failed");
  const signIn = async () => {
    setToken(secret.value.trim());
    const caller = await callRpc("GetCaller", {}).catch((cause) => {
      secret.select();
      const isUnauthenticated = cause instanceof ApiError && cause.status === 401;
      const message = "That key or token is unknown or has expired.";
      throw new Error(isUnauthenticated ? message : formatError(cause));
    });
    storeToken(caller, persistCheckbox.checked);
    onSignIn(caller);
  };
  /** @param {SubmitEvent} event */
  const onsubmit = (event) => {
    event.preventDefault();
    action.run(submitButton, signIn);
  };
  document.title = "Sign in · runlog";
  const form = h(
    "form.card",
    { onsubmit },
    h("img", { src: "icon.svg", alt: "" }),
    h("h1", "Sign in to runlog"),
    createField(
      "Key or token",
      secret,
      h("span", "An operator makes a key with ", h("code", "runlog key"), "."),
    ),
    h("label.check", persistCheckbox, "Stay signed in on this device"),
    action.element,
    submitButton,
  );
  return h("main.sign-in", form);
}
