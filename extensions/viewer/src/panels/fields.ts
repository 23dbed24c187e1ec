// The fields that hold an index. They stay in the page while they are needed, so that typing is not interrupted.
import { html, setAttributes, setText } from "../dom";

export interface Index {
  label: string;
  value: number;
  size: number;
  set(value: number): void;
}

export class IndexFields {
  readonly element: HTMLElement;
  private readonly fields: Field[] = [];

  /** `onTyping` is called whenever `complaint` may have changed. */
  constructor(
    className: string,
    private readonly onTyping: () => void,
  ) {
    this.element = html("div", { class: className });
  }

  /** About a field that holds no index. No values may be shown beside it. */
  get complaint(): string | undefined {
    return this.fields.find((field) => field.complaint)?.complaint;
  }

  /** An axis with one place gets no field. */
  draw(indices: Index[]): void {
    let previous: Element | undefined;
    for (const [at, index] of indices.entries()) {
      this.fields[at] ??= new Field(this.onTyping);
      const { element } = this.fields[at];
      this.fields[at].draw(index);
      if (index.size < 2 && index.value < 1) element.remove();
      else {
        if (!element.parentNode) previous ? previous.after(element) : this.element.prepend(element);
        previous = element;
      }
    }
    for (const field of this.fields.splice(indices.length)) field.element.remove();
  }
}

class Field {
  private readonly name = html("span");
  private readonly range = html("span", { class: "wb-muted" });
  private readonly input = html("input", { type: "number", min: 0 });
  readonly element = html("label", {}, this.name, this.input, this.range);
  complaint = "";
  private index!: Index;
  /** Typed, and not yet shown. */
  private awaited: number | null = null;

  constructor(onTyping: () => void) {
    const { input } = this;
    const oninput = () => {
      const { label, size, set } = this.index;
      const isValid = input.value !== "" && input.validity.valid;
      this.complaint = isValid ? "" : `Give ${label} a whole number from 0 to ${size - 1}.`;
      this.awaited = isValid ? input.valueAsNumber : null;
      if (isValid) set(input.valueAsNumber);
      onTyping();
    };
    const onblur = () => {
      if (this.complaint) input.value = String(this.index.value);
      [this.complaint, this.awaited] = ["", null];
      onTyping();
    };
    setAttributes(input, { oninput, onblur });
  }

  draw(index: Index): void {
    const { label, value, size } = index;
    this.index = index;
    setText(this.name, label);
    setText(this.range, `of 0–${size - 1}`);
    setAttributes(this.input, { max: size - 1, style: `width: calc(${String(size).length}ch + 28px)` });
    if (this.awaited === value) this.awaited = null;
    if (!this.complaint && this.awaited === null && this.input.valueAsNumber !== value) this.input.value = `${value}`;
  }
}
