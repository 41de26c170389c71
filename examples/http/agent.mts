// A guard for TypeScript, and an agent that is stuck in a loop.
// Start `killcord serve`, then, with Node 22.18 or later: node examples/http/agent.mts

// With @types/node installed, these two can go.
declare const process: { env: Record<string, string | undefined>; exitCode: number };
declare const AbortSignal: { timeout(milliseconds: number): AbortSignal };

/** This call did not run. Give the message to the model as the tool's error. */
export class Refused extends Error {}
/** The agent has been stopped. End the run. */
export class Killed extends Error {}

type Answer = { decision: "allow" | "refuse" | "stop"; id: string; message?: string };

export class Guard {
  readonly #who: { agent: string; session: string };

  constructor(agent: string, session: string) {
    this.#who = { agent, session };
  }

  /** Run a tool if it may run, and report how it ended. */
  async call<Args, Result>(tool: string, args: Args, run: (args: Args) => Promise<Result>): Promise<Result> {
    const { decision, id, message } = await this.#ask(tool, args);
    if (decision === "stop") throw new Killed(message);
    if (decision !== "allow") throw new Refused(message);
    try {
      const result = await run(args);
      await this.#report({ id, tool, outcome: "ok", result });
      return result;
    } catch (error) {
      await this.#report({ id, tool, outcome: "error", result: String(error) });
      throw error;
    }
  }

  async #ask(tool: string, args: unknown): Promise<Answer> {
    try {
      const response = await this.#post("calls", { tool, args });
      if (![200, 409, 423].includes(response.status)) throw new Error(await response.text());
      return await response.json();
    } catch (error) {
      console.error(`killcord: ${error}`);
      throw new Refused(`${tool} was not run: the safety monitor could not be asked.`);
    }
  }

  /** The tool has run by now. An error here would hide its result and invite a second run. */
  async #report(outcome: object): Promise<void> {
    try {
      const response = await this.#post("outcomes", outcome);
      if (!response.ok) throw new Error(await response.text());
    } catch (error) {
      console.error(`killcord: ${error}`);
    }
  }

  #post(route: string, fields: object): Promise<Response> {
    const { KILLCORD_URL: url = "http://127.0.0.1:7410", KILLCORD_CREDENTIAL: credential } = process.env;
    return fetch(`${url}/v1/${route}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(credential && { Authorization: `Bearer ${credential}` }) },
      body: JSON.stringify({ ...this.#who, ...fields }),
      signal: AbortSignal.timeout(30_000),
    });
  }
}

async function search(_args: { title: string }): Promise<string> {
  console.log("searched");
  return "no match";
}

const guard = new Guard("librarian", `run-${Date.now()}`);
for (let turn = 0; turn < 5; turn++) {
  try {
    await guard.call("search", { title: "Middlemarch" }, search);
  } catch (error) {
    if (!(error instanceof Refused || error instanceof Killed)) throw error;
    console.log(`${error.constructor.name}: ${error.message}`);
    process.exitCode = 1;
    if (error instanceof Killed) break;
  }
}
