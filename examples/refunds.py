"""A refund agent that pauses for approval, and is approved and resumed by another process.

python examples/refunds.py [MODEL]
"""

import logging
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal

import trimtab as tt

ORDERS = {"A1042": {"item": "desk lamp", "amount": Decimal("49.90")}}


@dataclass
class Refund:
    order_id: str
    amount: Decimal
    receipt: str


@tt.tool(read_only=True)
def find_order(order_id: str) -> dict[str, object]:
    """Look up an order and the amount that was paid for it."""
    if order_id not in ORDERS:
        raise tt.ToolError(f"There is no order {order_id}.")
    return {"order_id": order_id, **ORDERS[order_id]}


@tt.tool(approval=True)
def refund(order_id: str, amount: Decimal, ctx: tt.Context) -> dict[str, object]:
    """Refund an order."""
    if order_id not in ORDERS or amount != ORDERS[order_id]["amount"]:
        raise tt.ToolError("That is not the amount that was paid. Look the order up first.")
    return {"refunded": amount, "receipt": f"R-{ctx.idempotency_key[:4]}"}


agent = tt.Agent(
    "local:ibm-granite/granite-4.0-350m",
    name="refunds",
    system="You handle refunds. Call one tool at a time. Look the order up before you refund it.",
    tools=[find_order, refund],
    answer=Refund,
    temperature=0,
    limits=tt.Limits(max_turns=10),
)
PROMPT = "My order A1042 arrived broken. Please refund what I paid."


def show(stream):
    with stream:
        for event in stream:
            if isinstance(event, tt.ToolStarted | tt.ApprovalNeeded):
                arguments = ", ".join(f"{name}={value!r}" for name, value in event.call.arguments.items())
                label = "calls" if isinstance(event, tt.ToolStarted) else "asks for"
                print(f"  {label:9} {event.call.tool}({arguments})", flush=True)
            elif isinstance(event, tt.ToolFinished):
                print(f"  {'gets':9} {repr(event.content)[1:-1]}", flush=True)
    return stream.run


def main(model=None, run_id=None):
    logging.getLogger("trimtab").setLevel(logging.ERROR)  # The stored run has the adjustments.
    desk = agent.using(model=model)
    if run_id is None:
        print(f"Process {os.getpid()} starts a run: {PROMPT!r}", flush=True)
        run = show(desk.stream(PROMPT))
    else:
        print(f"\nProcess {os.getpid()} loads it from the store, approves it and resumes", flush=True)
        run = desk.load(run_id)
        for call in run.pending:
            run.approve(call.id, by="demo")
        run = show(desk.stream_resume(run_id))

    if run.pending:
        print(f"  Run {run.id} is {run.status}.", flush=True)
        return subprocess.call([sys.executable, __file__, model or "", run.id])
    print(f"  {'answers':9} {run.answer!r}\n")
    print(f"{run.turns} model turns, {run.usage.total_tokens} tokens. For every step and adjustment:")
    print(" ", shlex.join([sys.executable, "-m", "trimtab", "runs", "show", run.id]))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*[argument or None for argument in sys.argv[1:3]]))
    except tt.TrimtabError as error:
        sys.exit(str(error))
