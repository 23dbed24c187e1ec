// The kernel behind a widget: questions and their answers, and who has the say about the cursor.
import type { Address, DebuggerStatus } from "./scene";
import type { Kernel } from "./store";

const REPORT_MILLISECONDS = 200;
const STEPS_BEFORE_A_BURST = 20;
const GONE = "The kernel that ran this is gone. Run the cell again to see values.";

interface Traits {
  cursor: number;
  address: Address | null;
  _height: number;
  _is_sized: boolean;
  _scene: DataView<ArrayBuffer>;
  _edition: number;
  _latest: DataView<ArrayBuffer>[];
  /** How often Python has moved the cursor. */
  _moves: number;
  _status: DebuggerStatus | null;
}

interface Reply {
  id: string;
  answer?: unknown;
  error?: string;
  rollCall?: boolean;
}

export interface Model {
  get<K extends keyof Traits>(name: K): Traits[K];
  set<K extends keyof Traits>(name: K, value: Traits[K]): void;
  save_changes(): void;
  send(message: object): void;
  on(event: string, listener: (reply: Reply) => void): void;
}

/** Where the kernel stood at one moment, and how many of the page's steps it had heard of by then. */
interface Position {
  cursor: number;
  moves: number;
  heard: number;
}

export class Connection implements Kernel {
  /** Called when the kernel has heard of the page's latest step. */
  onCaughtUp = () => {};
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  private readonly view = Math.random().toString(36); // Every view of a widget hears every reply.
  private asked = 0;
  /** The steps that the page has taken, and those of them that the kernel has heard of. */
  private taken = 0;
  private heard = 0;
  /** The moves from Python that the page has made too. */
  private moves = -1;
  private unreported: { step: number; moves: number } | null = null;
  private resting: ReturnType<typeof setTimeout> | null = null;
  private inARow = 0;

  constructor(private readonly model: Model) {
    model.on("msg:custom", (reply) => {
      this.waiting.get(reply.id)?.(reply);
      this.waiting.delete(reply.id);
    });
  }

  ask<T>(kind: string, parameters: object): Promise<T> {
    // A debugger must be where the page is before its next command comes.
    if (this.unreported && this.model.get("_status")) this.flush();
    return new Promise<T>((resolve, reject) => {
      const id = `${this.view} ${this.asked++}`;
      try {
        this.model.send({ id, kind, arguments: parameters });
      } catch {
        throw new Error(GONE);
      }
      this.waiting.set(id, (reply) => (reply.error ? reject(new Error(reply.error)) : resolve(reply.answer as T)));
    });
  }

  /** Each message makes JupyterLab redraw its own bars, so a burst of steps is reported only now and then. */
  report(step: number): void {
    this.taken++;
    this.unreported = { step, moves: this.moves };
    this.inARow = this.resting ? this.inARow + 1 : 0;
    if (this.inARow < STEPS_BEFORE_A_BURST) this.flush();
  }

  select(address: Address | null): void {
    this.flush();
    try {
      this.model.set("address", address);
      this.model.save_changes();
    } catch {
      // With the kernel gone, the selection is the page's alone.
    }
  }

  position(): Position {
    return { cursor: this.model.get("cursor"), moves: this.model.get("_moves"), heard: this.heard };
  }

  /** A move from Python always holds. Any other cursor is only an echo while the page has taken later steps. */
  yieldsTo({ moves, heard }: Position): boolean {
    const isFromPython = moves !== this.moves;
    this.moves = moves;
    return isFromPython || heard === this.taken;
  }

  private flush(): void {
    const { unreported, taken } = this;
    clearTimeout(this.resting ?? undefined);
    this.resting = unreported && setTimeout(() => this.flush(), REPORT_MILLISECONDS);
    this.unreported = null;
    if (!unreported) return;
    const onHeard = () => {
      this.heard = taken;
      if (taken === this.taken) this.onCaughtUp();
    };
    this.ask("cursor", unreported).then(onHeard, () => {}); // It plays on without a kernel.
  }
}
