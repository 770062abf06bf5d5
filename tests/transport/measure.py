"""Client CPU of the libcurl transport beside a bare pycurl loop: `python -m tests.transport.measure`.

The server is another process, on loopback with TLS. Each figure is the median of five interleaved rounds.
"""

import asyncio
import os
import resource
import statistics
import subprocess
import sys
import time

import pycurl

from trimtab.transport.curl import CurlTransport
from trimtab.transport.protocol import HttpRequest

HEADERS = (("content-type", "application/json"), ("authorization", "Bearer made-up"))
DELTA = b"data: " + b"x" * 200 + b"\n\n"
transport = CurlTransport()


def serve():
    from tests.support.server import MockServer

    def paced(count, gap):
        for _ in range(int(count)):
            time.sleep(float(gap))
            yield DELTA

    def handler(request):
        server.requests.clear()
        return b"x" * 400 if request.path == "/" else (200, {}, paced(*request.path[1:].split("/")))

    with MockServer(handler, tls=True) as server:
        print(server.url, server.ca_file, flush=True)
        sys.stdin.read()


def bare_handle(request):
    curl = pycurl.Curl()
    curl.setopt(pycurl.CAINFO, os.environ["SSL_CERT_FILE"])
    curl.setopt(pycurl.CAPATH, None)
    curl.setopt(pycurl.PROXY, "")
    curl.setopt(pycurl.NOSIGNAL, True)
    curl.setopt(pycurl.URL, request.url)
    curl.setopt(pycurl.HTTPHEADER, [": ".join(pair) for pair in HEADERS] + ["Expect:"])
    return curl


def load(curl, request):
    curl.setopt(pycurl.POSTFIELDS, request.body)
    curl.setopt(pycurl.WRITEFUNCTION, [].append)
    return curl


def bare(request, calls):
    curl = bare_handle(request)
    for _ in range(calls):
        load(curl, request).perform()


async def bare_async(request, calls, tasks=1):
    async def work():
        curl = bare_handle(request)
        for _ in range(calls):
            await multi.perform(load(curl, request))

    async with pycurl.AsyncCurlMulti() as multi:
        await asyncio.gather(*(work() for _ in range(tasks)))


def ours(request, calls):
    for _ in range(calls):
        if request.url.endswith("/"):
            transport.send(request, 60)
        else:
            stream = transport.open(request, 60)
            while stream.read(60):
                pass


async def ours_async(request, calls, tasks=1):
    async def work():
        for _ in range(calls):
            if request.url.endswith("/"):
                await transport.asend(request, 60)
            else:
                stream = await transport.aopen(request, 60)
                while await stream.read(60):
                    pass

    await asyncio.gather(*(work() for _ in range(tasks)))


def cpu(function, *arguments):
    start = time.process_time()
    if pending := function(*arguments):
        asyncio.run(pending)
    return time.process_time() - start


def main():
    command = [sys.executable, "-m", "tests.transport.measure"]
    with subprocess.Popen([*command, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url, os.environ["SSL_CERT_FILE"] = server.stdout.readline().decode().split()
        for name, path, size, calls, units in [
            ("small call", "/", 100, 4000, 4000),
            ("200 KB call", "/", 200_000, 1000, 1000),
            ("paced delta", "/2000/0.0004", 100, 1, 2000),
        ]:
            request = HttpRequest("POST", url + path, HEADERS, b"x" * size)
            clients = (bare, ours, bare_async, ours_async)
            rounds = [[cpu(client, request, calls) for client in clients] for _ in range(5)]
            for client, seconds in zip(clients, zip(*rounds, strict=True), strict=True):
                print(f"{name:12} {client.__name__:11} {statistics.median(seconds) / units * 1e6:6.0f} us")
        for client in ("bare_async", "ours_async"):
            subprocess.run([*command, client, url], check=True)


def many_streams(client, url):
    seconds = cpu(globals()[client], HttpRequest("POST", url + "/100/0.02", HEADERS, b"{}"), 1, 500)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"500 streams  {client:11} {seconds:6.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    elif sys.argv[1:]:
        many_streams(*sys.argv[1:])
    else:
        main()
