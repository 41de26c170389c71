// Every order is confirmed in a dialog that names its object, so a list that moves under the pointer does no harm.

import { now, order, redraw, watch } from "./api.js";
import { h, patch } from "./dom.js";
import { button, facts, loaded, problem } from "./parts.js";
import { count, duration } from "./words.js";

const NOTICE_MS = 6000;
const dialog = document.querySelector("dialog");
let current = null;
let noticeTimer;

dialog.addEventListener("close", () => {
  if (!dialog.open) current = null; // unless another has opened since
  redraw();
});

export function drawDialog() {
  if (!current) return patch(dialog);
  const state = current;
  const { title, body, buttons, submit } = state.describe(state.typed);
  const oninput = ({ target }) => {
    state.typed[target.name] = target.value;
    redraw();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    submit?.();
  };
  const row = h(
    "div.buttons",
    state.busy && h("span.soft", "Sending…"),
    button("Cancel", () => dialog.close()),
    buttons,
  );
  const form = h("form", { key: state.key, oninput, onsubmit, autocomplete: "off" });
  // With nothing to submit there is something to read, so the focus starts at the top and not in a field.
  const heading = h("h2", { id: "dialog-title", ...(!submit && { tabindex: -1, autofocus: true }) }, title);
  patch(form, heading, body, problem(state.error), row);
  patch(dialog, form);
  if (!state.shown) dialog.showModal();
  state.shown = true;
}

function open(describe) {
  current = { describe, typed: {}, key: performance.now() };
  redraw();
}

async function send(name, fields, done) {
  const state = current;
  if (state.busy) return;
  Object.assign(state, { busy: true, error: null });
  redraw();
  try {
    await order(name, fields);
    if (current === state) dialog.close();
    tell(done);
  } catch (error) {
    state.error = error;
    if (current !== state) tell(`The order to ${name} failed: ${error.message}`, { stays: true });
  }
  state.busy = false;
  redraw();
}

function tell(text, { stays = false } = {}) {
  const notice = document.querySelector("#notice");
  clearTimeout(noticeTimer);
  patch(notice, h("p", text));
  if (!stays) noticeTimer = setTimeout(() => patch(notice), NOTICE_MS);
}

function field(name, label, attributes = {}) {
  return h("label", { key: name }, label, h("input", { name, required: true, maxlength: 2000, ...attributes }));
}

function option(name, value, label, checked = false) {
  return h("label.option", { key: value }, h("input", { type: "radio", name, value, checked, required: true }), label);
}

const submitter = (label, look = "primary") => h(`button.${look}`, { type: "submit" }, label);
const reasonField = () => field("reason", "Why, for the audit trail");

function levels() {
  return h(
    "fieldset",
    { "aria-label": "How" },
    option("level", "kill", "Kill: every further call is refused", true),
    option("level", "quarantine", "Quarantine: an enforcer cuts it off, and it runs on"),
  );
}

export function killAgent(agent) {
  open(({ reason, level = "kill" }) => ({
    title: [level === "kill" ? "Kill " : "Quarantine ", h("span.name", agent), "?"],
    body: [h("p", "This lasts until a person revives it."), reasonField(), levels()],
    buttons: submitter(level === "kill" ? "Kill" : "Quarantine", "danger"),
    submit: () => send("kill", { agent, reason, level }, `Requested the ${level} of ${agent}.`),
  }));
}

export function killSeveral() {
  open(({ agent, reason, level = "kill" }) => ({
    title: "Kill several agents?",
    body: [
      field("agent", "A name with * or ?, or * alone for the whole fleet", { maxlength: 256, spellcheck: "false" }),
      h("p.soft", { role: "status" }, agent ? matches(agent) : "It also stops any such agent that starts later."),
      reasonField(),
      levels(),
    ],
    buttons: submitter(level === "kill" ? "Kill" : "Quarantine", "danger"),
    submit: () => send("kill", { agent, reason, level, glob: true }, `Requested the ${level} of ${agent}.`),
  }));
}

function matches(agent) {
  const { data } = watch("matches", { agent }, { every: 5 });
  if (!data) return "Counting…";
  if (!data.total) return "No agent matches now. It would stop one that starts later.";
  return `Matches ${count(data.total, "agent")}: ${data.rows.join(", ")}${data.total > data.rows.length ? ", …" : ""}`;
}

export function stopSession(agent, session) {
  open(({ reason }) => ({
    title: ["Stop the session ", h("span.name", session), "?"],
    body: [h("p", "Its sub-agents stop too. The other sessions of ", h("b.name", agent), " go on."), reasonField()],
    buttons: submitter("Stop", "danger"),
    submit: () => send("kill", { agent, session, reason, level: "stop" }, `Requested the stop of ${session}.`),
  }));
}

export function revive(kill) {
  const verb = kill.level === "stop" ? "Release" : "Revive";
  const whom = kill.level === "stop" ? "a session of " : kill.glob ? "every agent that matches " : "";
  open(({ reason, changed }) => ({
    title: [`${verb} ${whom}`, h("span.name", kill.agent), "?"],
    body: [
      facts([
        [kill.rule ? `Stopped by the rule ${kill.rule}` : `Stopped by ${kill.by}`, kill.reason],
        ["Session", kill.session || null],
      ]),
      h("p", "This lifts ", h("code", kill.id), " and no other. Calls resume without a restart."),
      field("reason", "Why it is safe to go on"),
      field("changed", "What was changed so that it does not happen again"),
    ],
    buttons: submitter(verb),
    submit: () => send("revive", { agent: kill.agent, kill: kill.id, reason, changed }, `Lifted ${kill.id}.`),
  }));
}

export function resetBreaker({ agent, id, reason: why }) {
  open(({ reason }) => ({
    title: ["Close this breaker of ", h("span.name", agent), "?"],
    body: [h("p", why), h("p.soft", "It closes by itself when a probe succeeds."), reasonField()],
    buttons: submitter("Close breaker"),
    submit: () => send("reset", { agent, breaker: id, reason }, "Closed the breaker."),
  }));
}

/** It has no `submit`, so that Enter in a field approves nothing. */
export function review({ agent, id, tool }) {
  open(({ reason = "", target = "" }) => {
    const source = watch("held-call", { agent, id }, { every: Infinity });
    const call = source.data;
    const answer = { agent, hold: id, reason };
    const ready = call && call.expires > now() && (call.target === null || call.target === target);
    const approve = () =>
      send("approve", { ...answer, digest: call.digest, target: call.target && target }, "Approved, for one call.");
    return {
      title: ["Let ", h("span.name", call?.agent ?? agent), " call ", h("span.name", call?.tool ?? tool), "?"],
      body: [
        h("div.stack", loaded(source, heldCall)),
        field("reason", "A note for the audit trail (optional)", { required: false }),
      ],
      buttons: [
        button("Deny", () => send("deny", answer, "Denied the call.")),
        h("button.primary", { type: "button", key: "approve", disabled: !ready, onclick: approve }, "Approve once"),
      ],
    };
  });
}

function heldCall({ rule, reason, session, expires, args, target }) {
  return [
    facts([
      [`Held by ${rule}`, reason],
      ["Session", session || null],
      ["Expires", expires > now() ? `in ${duration(expires - now())}` : "It has expired, so the call was refused"],
    ]),
    // It does not scroll by itself: the buttons come only after all that an approval covers.
    h("pre", args),
    h("p.soft", "These arguments match what the monitor signed."),
    target !== null && field("target", h("span", "To approve, type ", h("code", target)), { spellcheck: "false" }),
  ];
}

export function resolveAction({ id, action, note }) {
  open(({ verdict, reason }) => ({
    title: ["What became of ", h("span.name", action), "?"],
    body: [
      h("p", note),
      h("p.soft", "Look at its target first. This changes the ledger, and sends nothing to the target."),
      h(
        "fieldset",
        { "aria-label": "Its outcome" },
        option("verdict", "committed", "It happened, and it stands"),
        option("verdict", "rolled-back", "No trace of it is left"),
        option("verdict", "retry", "Let recovery carry on from where it paused"),
      ),
      reasonField(),
    ],
    buttons: submitter("Resolve"),
    submit: () => send("resolve", { action: id, verdict, reason }, `Resolved ${id}.`),
  }));
}
