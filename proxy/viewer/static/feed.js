// The lines of one branch of a conversation: the newest first, older ones on request, new ones live.

import { POLL_MS, get, pause, until } from "./api.js";

const TURNS_AT_A_TIME = 300;
const MAX_LIVE_RECORDS = 5000;
/** In place of a branch: every turn that is logged under the name. */
export const ALL = "all";

export class Feed {
  /** Whether older lines may remain, and whether they are being looked for. */
  more = true;
  busy = true;
  /** The branch that the proxy chose, the latest few `others` under its name, and how many those are. */
  branch = null;
  others = [];
  otherCount = 0;
  /** The branch that has newer turns, and whether the app has left this one for it. */
  successor = null;
  isLeft = false;
  /** The conversation's `arm` and outcomes, as `outcome.js` takes them. Null until a turn has ended. */
  standing = null;
  /** When the question was sent that `standing` answers. */
  askedAt = 0;
  #stopped = new AbortController();
  #place;
  #cursor;

  /**
   * `place` names a `conversation`, and perhaps a `branch` or a `turn` of it.
   * `view.add(page, older)` takes each slice. Looking back goes on while `view.size` is small or
   * `view.lacksTarget`. `view.restart()` asks for a new feed, before this one fills the tab's memory.
   * `view.leaveFor(branch)` is told when the app leaves this branch, and says whether it goes along.
   */
  constructor(place, view) {
    Object.assign(this, { asked: place.branch, view });
    this.#place = place;
    until(this.#stopped.signal, () => this.#run());
  }

  stop() {
    this.#stopped.abort();
  }

  older(wanted = this.view.size + TURNS_AT_A_TIME) {
    until(this.#stopped.signal, async () => {
      this.busy = true;
      this.view.add({ records: [] }, true);
      while (this.more && (this.view.size < wanted || this.view.lacksTarget)) {
        this.#takeOlder(await this.#get({ before: this.#cursor }));
      }
      this.busy = false;
      this.view.add({ records: [] }, true);
    });
  }

  async #run() {
    let page = await this.#get({});
    this.branch = page.branch;
    this.#takeOlder(page);
    this.older(TURNS_AT_A_TIME);
    let after = page.end;
    for (let taken = 0, behind = false; taken < MAX_LIVE_RECORDS; taken += page.records.length) {
      await pause(behind ? 0 : POLL_MS, this.#stopped.signal);
      const about = () => JSON.stringify([this.others, this.standing]);
      const [before, wasLeft] = [about(), this.isLeft];
      page = await this.#get({ after });
      if (page.is_other_log || page.branch !== this.branch) break;
      if (this.isLeft && !wasLeft && this.view.leaveFor(this.successor)) return;
      ({ cursor: after, more: behind } = page);
      if (page.records.length || before !== about()) this.view.add(page, false);
    }
    this.view.restart();
  }

  #takeOlder(page) {
    ({ cursor: this.#cursor, more: this.more } = page);
    this.view.add(page, true);
  }

  /** No turn comes until all of the log is indexed. Each question takes that further. */
  async #get(cursor) {
    for (;;) {
      const params = { ...this.#place, branch: this.branch ?? this.asked ?? "", figures: 1, ...cursor };
      const askedAt = performance.now();
      const page = await get("log", params, { signal: this.#stopped.signal });
      if (page.progress === 1) {
        Object.assign(this, { standing: page.standing, askedAt });
        if (page.others) ({ others: this.others, other_count: this.otherCount, successor: this.successor, is_left: this.isLeft } = page);
        return page;
      }
    }
  }
}
