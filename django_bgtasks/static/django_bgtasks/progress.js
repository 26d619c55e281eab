"use strict";
// Defines <bgtasks-progress>, which polls a task's progress.
// A page with several bars loads this file several times.
if (!customElements.get("bgtasks-progress")) {
  const FIRST_PAUSE = 500;
  const LONGEST_PAUSE = 4000;

  customElements.define("bgtasks-progress", class extends HTMLElement {
    #pause = FIRST_PAUSE;
    #last;
    #timer;

    connectedCallback() {
      if (!("ended" in this.dataset)) this.#wait();
    }

    disconnectedCallback() {
      clearTimeout(this.#timer);
    }

    #wait() {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#poll(), this.#pause);
    }

    async #poll() {
      this.#pause = Math.min(this.#pause * 1.3, LONGEST_PAUSE);
      try {
        const response = await fetch(this.dataset.url, { signal: AbortSignal.timeout(15000) });
        if (response.status === 404 || response.status === 410) {
          return this.#freeze("unknown", this.dataset.stale);
        }
        if (!response.ok) throw new Error(response.statusText);
        this.#show(await response.json());
      } catch {
        // The network or the server may be back by the next try.
        this.#freeze("offline", this.dataset.offline ?? "Offline");
      }
      if (this.isConnected && !("ended" in this.dataset)) this.#wait();
    }

    #freeze(status, label) {
      this.dataset.status = status;
      this.querySelector("progress").value ||= 0;
      this.#setText("label", label);
    }

    #show(progress) {
      const text = JSON.stringify(progress);
      if (text !== this.#last) this.#pause = FIRST_PAUSE;
      this.#last = text;
      const bar = this.querySelector("progress");
      if (progress.percent !== null || progress.ended) bar.value = progress.percent ?? 0;
      else bar.removeAttribute("value");
      this.dataset.status = progress.status;
      this.#setText("label", progress.label);
      this.#setText("percent", progress.percent === null ? "" : `${Math.floor(progress.percent)}%`);
      this.#setText("message", progress.message);
      if (!progress.ended) return;
      this.dataset.ended = "";
      this.dispatchEvent(new CustomEvent("bgtasks:ended", { bubbles: true, detail: progress }));
      if ("reload" in this.dataset) location.reload();
    }

    // Writing the same text again would make a screen reader repeat it.
    #setText(part, text) {
      const element = this.querySelector(`[data-part="${part}"]`);
      if (element.textContent !== text) element.textContent = text;
    }
  });
}
