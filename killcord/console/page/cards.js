// A card for each thing that is in force or waits for a person.

import { now } from "./api.js";
import { resetBreaker, review, revive } from "./dialogs.js";
import { h } from "./dom.js";
import { agentLink, button, pill, timeAgo } from "./parts.js";
import { here, to } from "./places.js";
import { count, duration, number } from "./words.js";

const VERBS = { kill: "killed", quarantine: "quarantined", stop: "stopped" };

function card({ id, tone, title, text, notes, buttons }) {
  return h(
    `article.card.${tone}`,
    { key: id },
    h(
      "div",
      h("h2", title),
      h("p", text),
      h(
        "p.notes",
        notes.filter(Boolean).map((note) => h("span", note)),
      ),
    ),
    h("div.buttons", buttons),
  );
}

function why(id) {
  return here().page !== "alert" && h("a.button", { href: to("alert", { id }), "data-row": true }, "See why");
}

export function holdCard(hold) {
  return card({
    id: hold.id,
    tone: "asking",
    title: [agentLink(hold.agent), " waits to call ", h("span.name", hold.tool)],
    text: hold.reason,
    notes: [pill({ label: `${duration(hold.expires - now())} left`, tone: "asking" }), `Held by ${hold.rule}`],
    buttons: [why(hold.id), button("Review", () => review(hold), "primary")],
  });
}

function answer({ state, waiting_for, confirmed_by, agents }) {
  if (state === "requested") return `Requested: ${count(waiting_for, "guard has", "guards have")} not confirmed`;
  if (state === "unanswered") return `Unanswered: ${count(waiting_for, "guard has", "guards have")} gone silent`;
  return confirmed_by ? "Confirmed" : agents ? "No live guard" : "No such agent has reported";
}

export function killCard(kill) {
  const whom = kill.glob
    ? ["Every agent that matches ", h("a.name", { href: to("fleet", { text: kill.agent }) }, kill.agent)]
    : [
        kill.level === "stop" && ["The session ", h("span.name", kill.session || "(default)"), " of "],
        agentLink(kill.agent),
      ];
  const isRequested = kill.state === "requested";
  const inFlight = kill.in_flight.map(([tool, calls]) => (calls > 1 ? `${tool} × ${number(calls)}` : tool));
  return card({
    id: kill.id,
    tone: isRequested || kill.level === "stop" ? "warning" : "critical",
    title: [whom, ` is ${isRequested ? "being " : ""}${VERBS[kill.level]}`],
    text: kill.reason,
    notes: [
      pill({ label: answer(kill), tone: kill.waiting_for ? "warning" : "plain" }),
      [kill.rule ? `By the rule ${kill.rule}, ` : `By ${kill.by}, `, timeAgo(kill.ts)],
      kill.glob && count(kill.agents, "agent"),
      inFlight.length > 0 && h("b", `Still in flight: ${inFlight.join(", ")}`),
      kill.enforced && `Enforcement: ${kill.enforced}`,
    ],
    buttons: [why(kill.id), button(kill.level === "stop" ? "Release" : "Revive", () => revive(kill))],
  });
}

export function breakerCard(breaker) {
  const left = breaker.until - now();
  return card({
    id: breaker.id,
    tone: "warning",
    title: [agentLink(breaker.agent), " has a breaker open"],
    text: breaker.reason,
    notes: [
      pill({ label: left > 0 ? `Cooling down for ${duration(left)}` : "Open until a probe succeeds", tone: "plain" }),
      `By the rule ${breaker.rule}`,
      breaker.session && `In the session ${breaker.session}`,
    ],
    buttons: [why(breaker.id), button("Close breaker", () => resetBreaker(breaker))],
  });
}

export function reviewCard(action) {
  return card({
    id: action.id,
    tone: "asking",
    title: [h("span.name", action.action), " by ", agentLink(action.agent), " needs review"],
    text: action.note,
    notes: [h("code", action.args), timeAgo(action.created)],
    buttons: h("a.button", { href: to("action", { id: action.id }), "data-row": true }, "Open"),
  });
}

/** What waits for an answer comes first. */
export function matterCards({ holds, kills, stops, breakers }, reviews = []) {
  const some = ({ total, rows }, draw, noun) => [
    rows.map(draw),
    total > rows.length &&
      h(
        "p.more",
        { key: noun },
        `And ${number(total - rows.length)} more ${noun}. `,
        h("a", { href: to("fleet") }, "See the fleet"),
      ),
  ];
  return [
    some(holds, holdCard, "held calls"),
    some(kills, killCard, "kills"),
    reviews.map(reviewCard),
    some(stops, killCard, "stopped sessions"),
    some(breakers, breakerCard, "open breakers"),
  ];
}
