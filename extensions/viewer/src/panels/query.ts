// Asks the kernel one question at a time. What is wanted in the meantime replaces what was wanted before.
import type { Store } from "../store";

const PATIENCE_MILLISECONDS = 250;
const WAITING = "Waiting for the kernel, which is busy. If it was restarted, run the cell again to see values.";

export class Query<Answer, Question extends object = object> {
  private wanted: Question | null = null;
  private asked = "";
  private waiting = false;
  private timer = 0;

  /** `onDelay` is called when an answer is slow to come, so that the one before does not pass for it. */
  constructor(
    private readonly store: Store,
    private readonly kind: string,
    private readonly onAnswer: (answer: Answer, question: Question) => void,
    private readonly onError: (message: string) => void,
    private readonly onDelay?: (message: string) => void,
  ) {}

  forget(): void {
    this.asked = "";
  }

  /** `version` asks again although the parameters are the same. */
  async want(parameters: Question, version = 0): Promise<void> {
    const key = JSON.stringify([parameters, version]);
    if (key === this.asked) return;
    this.asked = key;
    this.wanted = parameters;
    this.timer ||= setTimeout(() => {
      this.timer = 0;
      this.onDelay?.(WAITING);
    }, PATIENCE_MILLISECONDS);
    if (this.waiting) return;
    this.waiting = true;
    while (this.wanted) {
      const asking: Question = this.wanted;
      this.wanted = null;
      try {
        const answer = await this.store.kernel.ask<Answer>(this.kind, asking);
        if (!this.wanted && this.asked) this.onAnswer(answer, asking);
      } catch (error) {
        if (!this.wanted && this.asked) this.onError((error as Error).message);
      }
    }
    clearTimeout(this.timer);
    [this.waiting, this.timer] = [false, 0];
  }
}
