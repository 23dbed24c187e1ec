// A list of any length, of which only the rows on screen are in the page.
import { html } from "../dom";
import type { Run } from "../run";
import type { Store } from "../store";

const ROW_PIXELS = 22;
const SPARE_ROWS = 6;

export class List {
  private readonly rows = html("div", { class: "wb-rows" });
  readonly element = html("div", { class: "wb-list", onscroll: () => this.drawRows() }, this.rows);
  private shown = new Map<number, HTMLElement>();
  private count = 0;
  private followed = -1;
  private pressed = false;

  /** Rows that `wrap` are as tall as their text, so the list scrolls by whole rows. */
  constructor(
    private readonly row: (index: number) => HTMLElement,
    onPick: (index: number) => void,
    private readonly wrap = false,
  ) {
    // Rows are replaced as the run plays, so a click is placed by where it fell and not by what it hit.
    this.rows.addEventListener("pointerdown", () => {
      this.pressed = true;
    });
    this.rows.addEventListener("pointerup", (event) => {
      const hit = [...this.shown].find(([, row]) => event.clientY < row.getBoundingClientRect().bottom);
      if (this.pressed && event.button === 0 && hit) onPick(hit[0]);
      this.pressed = false;
    });
  }

  /** Scrolls to the row `follow` when that changes, and otherwise leaves the scrolling to the user. */
  draw(count: number, follow: number): void {
    const { element } = this;
    this.count = count;
    this.rows.style.height = `${count * ROW_PIXELS + (this.wrap ? element.clientHeight - 2 * ROW_PIXELS : 0)}px`;
    if (follow >= 0 && follow !== this.followed) {
      const [box, row] = [element, this.shown.get(follow)].map((each) => each?.getBoundingClientRect());
      const margin = Math.min(3 * ROW_PIXELS, element.clientHeight / 4);
      if (!box || !row || row.top < box.top || row.bottom > box.bottom - margin)
        element.scrollTop = follow * ROW_PIXELS - element.clientHeight / (this.wrap ? 6 : 3);
    }
    this.followed = follow;
    this.drawRows();
  }

  /** `followed` is the row that the next `draw` will be asked to follow. */
  toTop(followed: number): void {
    this.followed = followed;
    this.element.scrollTop = 0;
  }

  private drawRows(): void {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / ROW_PIXELS) - (this.wrap ? 0 : SPARE_ROWS));
    const end = Math.min(this.count, Math.ceil((scrollTop + clientHeight) / ROW_PIXELS) + SPARE_ROWS);
    this.rows.style.paddingTop = `${first * ROW_PIXELS}px`;
    // Most rows are as they were, and those that stay in the page need no new layout.
    const shown = new Map<number, HTMLElement>();
    for (let index = first; index < end; index++) {
      const [before, now] = [this.shown.get(index), this.row(index)];
      shown.set(index, before?.isEqualNode(now) ? before : now);
    }
    for (const [index, row] of this.shown) if (shown.get(index) !== row) row.remove();
    let next = this.rows.firstChild;
    for (const row of shown.values()) {
      if (row === next) next = next.nextSibling;
      else this.rows.insertBefore(row, next);
    }
    this.shown = shown;
  }
}

/** What was clicked is a tensor: it is shown with the node that writes it. */
export function pickTensor(store: Store, run: Run, tensor: number, iteration?: number): void {
  const { nodes, tensors } = run.scene;
  const { name, stream } = tensors[tensor];
  const writer = nodes[run.writerOf[tensor]]?.name ?? name;
  store.pick({ run, name: writer, tensor: name, iteration: stream ? iteration : undefined }, true);
}

/** A name that loses its start, not its end, when there is no room. */
export function nameCell(name: string): HTMLElement {
  return html("span", { class: "wb-cut", title: name }, html("bdi", {}, name));
}

export function choices<T extends string>(options: T[], chosen: T, choose: (option: T) => void): HTMLElement {
  const option = (text: T) =>
    html("button", { type: "button", "aria-pressed": String(text === chosen), onclick: () => choose(text) }, text);
  return html("span", { class: "wb-choices" }, ...options.map(option));
}
