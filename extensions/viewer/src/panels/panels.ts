// The tabs beside the graph. Only the open one is drawn.
import { fill, html, setAttributes } from "../dom";
import type { Part, Store, Tab } from "../store";
import { CountersPanel } from "./counters";
import { GradientsPanel } from "./gradients";
import { Inspector } from "./inspector";
import { LogPanel } from "./log";
import { SchedulePanel } from "./schedule";

export class Panels implements Part {
  readonly element: HTMLElement;
  private readonly body = html("div", { class: "wb-panel", role: "tabpanel" });
  private readonly tabs = new Map<Tab, HTMLElement>();
  private open: { tab: Tab; part: Part } | null = null;

  constructor(private readonly store: Store) {
    const { forward, backward } = store.run.scene.planned;
    const hasRun = forward !== undefined;
    const offered = { Node: true, Counters: hasRun, Gradients: backward !== undefined, Schedule: hasRun, Log: true };
    for (const tab of Object.keys(offered) as Tab[]) {
      const onclick = () => store.update({ tab });
      if (offered[tab]) this.tabs.set(tab, html("button", { type: "button", role: "tab", onclick }, tab));
    }
    const list = html("div", { class: "wb-tabs", role: "tablist" }, ...this.tabs.values());
    this.element = html("div", { class: "wb-side" }, list, this.body);
  }

  draw(): void {
    const { store } = this;
    const { tab } = store;
    if (this.open?.tab !== tab) {
      const kinds = {
        Node: Inspector,
        Counters: CountersPanel,
        Gradients: GradientsPanel,
        Schedule: SchedulePanel,
        Log: LogPanel,
      };
      store.marked = null;
      this.open = { tab, part: new kinds[tab](store) };
      fill(this.body, this.open.part.element);
      setAttributes(this.body, { "aria-label": tab });
      for (const [name, element] of this.tabs) setAttributes(element, { "aria-selected": String(name === tab) });
    }
    this.open.part.draw();
  }
}
