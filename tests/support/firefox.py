"""Debian's Firefox, driven over WebDriver BiDi. Playwright drives only a Firefox of its own."""

import itertools
import json
import shutil
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager

import websocket

from tests.support.jupyterlab import free_port

KEYS = {"Home": "\ue011", "End": "\ue010", "ArrowRight": "\ue014"}
_PATIENCE_SECONDS = 90
# Firefox fetches its own settings and updates in the background. With no names resolved and no proxy, it cannot.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


def firefox_path():
    return shutil.which("firefox-esr") or shutil.which("firefox")


def _once(attempt):
    """The first result that is true."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := attempt()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


@contextmanager
def firefox(folder):
    (profile := folder / "profile").mkdir()
    lines = (f'user_pref("{name}", {json.dumps(value)});' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    port, log = free_port(), folder / "firefox.log"
    command = [firefox_path(), "--headless", "--no-remote", "--profile", profile]
    with ExitStack() as stack:
        process = subprocess.Popen(
            [*command, f"--remote-debugging-port={port}"],
            env={"HOME": str(folder), "PATH": "/usr/bin:/bin"},
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        assert _once(lambda: "WebDriver BiDi listening" in log.read_text()), log.read_text()
        address = f"ws://127.0.0.1:{port}/session"
        socket = websocket.create_connection(address, _PATIENCE_SECONDS, suppress_origin=True, http_no_proxy=["*"])
        yield Firefox(stack.enter_context(closing(socket)))


class Firefox:
    """Its one tab. `errors` has what the page has thrown or logged as an error."""

    def __init__(self, socket):
        self._socket, self._ids, self.errors = socket, itertools.count(), []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.tab = self.call("browsingContext.create", type="tab")["context"]
        self.call("browsingContext.setViewport", context=self.tab, viewport={"width": 1280, "height": 720})

    def call(self, method, **parameters):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": parameters}))
        while (message := json.loads(self._socket.recv()))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, path):
        self.call("browsingContext.navigate", context=self.tab, url=path.as_uri(), wait="complete")

    def evaluate(self, expression):
        """For one that gives a string, a number or a boolean."""
        outcome = self.call("script.evaluate", expression=expression, target={"context": self.tab}, awaitPromise=True)
        assert outcome["type"] == "success", outcome
        return outcome["result"].get("value")

    def expect(self, selector, text=""):
        """Waits until the first such element is there, with this text in it."""
        content = f"document.querySelector({json.dumps(selector)})?.textContent"
        assert _once(lambda: self.evaluate(f"{content}?.includes({json.dumps(text)})")), (selector, self.errors)

    def press(self, *keys):
        strokes = [{"type": kind, "value": KEYS.get(key, key)} for key in keys for kind in ("keyDown", "keyUp")]
        self._act({"type": "key", "id": "keyboard", "actions": strokes})

    def click(self, selector):
        self.expect(selector)
        found = self.call("browsingContext.locateNodes", context=self.tab, locator={"type": "css", "value": selector})
        origin = {"type": "element", "element": {"sharedId": found["nodes"][0]["sharedId"]}}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act({"type": "pointer", "id": "mouse", "actions": [move, *presses]})

    def _act(self, source):
        self.call("input.performActions", context=self.tab, actions=[source])
