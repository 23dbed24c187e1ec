// The tabs beside the graph. Only the open one is drawn.
import { fill, html, setAttributes } from "../dom";
import type { Run } from "../run";
import type { Part, Store, Tab } from "../store";
import { ComparisonPanel } from "./comparison";
import { CountersPanel } from "./counters";
import { EditsPanel } from "./edits";
import { GradientsPanel } from "./gradients";
import { Inspector } from "./inspector";
import { LogPanel } from "./log";
import { MemoryPanel } from "./memory";
import { PlacementPanel } from "./placement";
import { PrecisionPanel } from "./precision";
import { SchedulePanel } from "./schedule";
import { SearchPanel } from "./search";

const PANELS: Record<Tab | "Find", new (store: Store) => Part> = {
  Compare: ComparisonPanel,
  Placement: PlacementPanel,
  Memory: MemoryPanel,
  Precision: PrecisionPanel,
  Node: Inspector,
  Counters: CountersPanel,
  Gradients: GradientsPanel,
  Schedule: SchedulePanel,
  Log: LogPanel,
  Edits: EditsPanel,
  Find: SearchPanel,
};

const ABOUT_ONE_RUN = ["Counters", "Gradients", "Schedule", "Log"];

function offeredTabs({ ownTab, run, status }: Store): Tab[] {
  const { planned, placement } = run.scene;
  const hasRun = planned.forward !== undefined && !placement;
  const tabs = [
    ownTab,
    placement?.inSeconds !== false && "Node",
    hasRun && "Counters",
    planned.backward !== undefined && "Gradients",
    hasRun && "Schedule",
    "Log",
    status && "Edits",
  ] as const;
  return tabs.filter((tab): tab is Tab => Boolean(tab));
}

export class Panels implements Part {
  readonly element: HTMLElement;
  private readonly body = html("div", { class: "wb-panel", role: "tabpanel" });
  private readonly scope = html("div", { class: "wb-scope wb-cut" });
  private readonly tabs = new Map<string, HTMLElement>();
  private open: { tab: string; run: Run | null; part: Part } | null = null;

  constructor(private readonly store: Store) {
    for (const tab of offeredTabs(store)) {
      const onclick = () => store.update({ tab, sought: "" });
      this.tabs.set(tab, html("button", { type: "button", role: "tab", onclick }, tab));
    }
    const list = html("div", { class: "wb-tabs", role: "tablist" }, ...this.tabs.values());
    this.element = html(
      "div",
      { class: "wb-side", "data-wide": store.ownTab !== undefined },
      list,
      this.scope,
      this.body,
    );
  }

  draw(): void {
    const { store } = this;
    const tab = store.sought ? "Find" : store.tab;
    const run = ABOUT_ONE_RUN.includes(tab) ? store.viewed : null;
    if (this.open?.tab !== tab || this.open.run !== run) {
      store.marked = null;
      this.open = { tab, run, part: new PANELS[tab](store) };
      this.scope.hidden = !run?.outer;
      fill(this.scope, html("bdi", {}, run?.title));
      fill(this.body, this.open.part.element);
      setAttributes(this.body, { "aria-label": tab });
      for (const [name, element] of this.tabs) setAttributes(element, { "aria-selected": String(name === tab) });
    }
    this.open.part.draw();
  }
}
