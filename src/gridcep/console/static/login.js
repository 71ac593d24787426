// Asks for the token of a protected server.

import { keepToken } from "./api.js";
import { h } from "./dom.js";
import { field, notice } from "./parts.js";
import { poll, store } from "./store.js";

export const brand = () =>
  h("div.brand", null, h("img", { src: "static/logo.svg", alt: "", width: 24, height: 24 }), "gridcep");

export function login() {
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(event.target.elements.token.value.trim());
    poll();
  };
  const props = {
    type: "password",
    name: "token",
    required: true,
    autofocus: true,
    autocomplete: "off",
    pattern: "[ -~]+",
  };
  return h(
    "main.gate",
    { key: "login" },
    h(
      "form.panel.padded.stack",
      { onsubmit },
      brand(),
      h("h1", null, "This console is protected"),
      h(
        "p.muted",
        null,
        "Enter the token that the server was started with. It is kept until this tab is closed.",
      ),
      field("Token", h("input", props)),
      store.refused && notice("bad", "The server has refused that token."),
      h("button.primary", { type: "submit" }, "Unlock"),
    ),
  );
}
