// The records that match some filters: the newest first, older ones on request, new ones live.

const POLL_MS = 700;
const SLICES_AT_A_TIME = 64;
const MAX_LIVE_RECORDS = 5000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Feed {
  /** Whether older records may remain, and whether they are being looked for. */
  more = true;
  busy = true;
  #stopped = new AbortController();
  #cursor;

  /**
   * `view.add(records, older)` takes each slice. Looking back pauses once `view.size` has grown by
   * `view.pageSize`. `view.restart()` asks for a new feed, before this one fills the tab's memory.
   */
  constructor(filters, view, report) {
    Object.assign(this, { filters, view, report });
    this.#guard(() => this.#run());
  }

  stop() {
    this.#stopped.abort();
  }

  older() {
    if (!this.busy) this.#guard(() => this.#lookBack(this.view.size + this.view.pageSize));
  }

  async #guard(work) {
    try {
      await work();
    } catch (error) {
      if (!this.#stopped.signal.aborted) throw error;
    }
  }

  async #run() {
    let page = await this.#get({});
    this.#takeOlder(page);
    this.#guard(() => this.#lookBack(this.view.pageSize));
    let after = page.end;
    for (let taken = 0, behind = false; taken < MAX_LIVE_RECORDS; taken += page.records.length) {
      do await sleep(behind ? 0 : POLL_MS);
      while (document.hidden && !this.#stopped.signal.aborted);
      page = await this.#get({ after });
      ({ cursor: after, more: behind } = page);
      if (page.records.length) this.view.add(page.records, false);
    }
    this.view.restart();
  }

  async #lookBack(wanted) {
    this.busy = true;
    this.view.add([], true);
    for (let n = 0; this.more && this.view.size < wanted && n < SLICES_AT_A_TIME; n++) {
      this.#takeOlder(await this.#get({ before: this.#cursor }));
    }
    this.busy = false;
    this.view.add([], true);
  }

  #takeOlder(page) {
    ({ cursor: this.#cursor, more: this.more } = page);
    this.view.add(page.records, true);
  }

  /** Keeps trying until it has the page or the feed is stopped. */
  async #get(cursor) {
    // `fetch` refuses a URL with a password in it, and a relative one would inherit the page's.
    const url = new URL("api/log", location.origin + location.pathname);
    url.search = new URLSearchParams({ ...this.filters, ...cursor });
    const { signal } = this.#stopped;
    for (;;) {
      let problem = "Cannot reach the proxy. Retrying.";
      try {
        const reply = await fetch(url, { signal });
        if (reply.ok) {
          const page = await reply.json();
          signal.throwIfAborted();
          this.report("");
          return page;
        }
        problem = `${reply.status}: ${(await reply.text()).slice(0, 120)}`;
      } catch {
        signal.throwIfAborted();
      }
      this.report(problem);
      await sleep(2 * POLL_MS);
    }
  }
}

/** Keep a "look further back" button in step with its feed. */
export function showMore(button, feed) {
  button.dataset.label ??= button.textContent;
  button.hidden = !feed.more;
  button.ariaDisabled = feed.busy;
  button.textContent = feed.busy ? "Reading the log…" : button.dataset.label;
  button.onclick = () => feed.older();
}
