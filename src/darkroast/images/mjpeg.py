"""Showing frames in a browser, as Motion JPEG over HTTP."""

import io
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from darkroast.errors import Error
from darkroast.images.reading import Pixels, to_image

_QUALITY = 80


class MjpegServer(socketserver.ThreadingTCPServer):
    """Each viewer gets the newest frame when it is ready for one, so none holds up the work."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # there it would let two servers share a port

    def __init__(self, host: str, port: int) -> None:
        try:
            super().__init__((host, port), _Viewer)
        except (OSError, OverflowError) as error:
            raise Error(
                f"cannot be listened on: {error}",
                where=f"{host}:{port}",
                hint="choose another port",
            ) from error
        self._image: Pixels | None = None
        self._is_closed, self._changed = False, threading.Condition()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def show(self, image: Pixels) -> None:
        with self._changed:
            self._image = image
            self._changed.notify_all()

    def images(self) -> Iterator[Pixels]:
        shown = None
        while True:
            with self._changed:
                while self._image is shown and not self._is_closed:
                    self._changed.wait()
                if self._image is shown or self._image is None:
                    return
                shown = self._image
            yield shown

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self.shutdown()
        self.server_close()


class _Viewer(BaseHTTPRequestHandler):
    server: MjpegServer
    timeout = 30

    def do_GET(self) -> None:
        with suppress(OSError):  # the viewer has left
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            for image in self.server.images():
                jpeg = io.BytesIO()
                to_image(image).save(jpeg, "JPEG", quality=_QUALITY)
                head = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                )
                self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")

    def log_message(self, format: str, *args: object) -> None:
        pass
