"""rename.py PORT TO-PORT OLD=NEW...: passes plain TCP on, and renames words in the answers by others as long."""
import asyncio
import sys

NAMES = [pair.encode().split(b"=") for pair in sys.argv[3:]]


async def pump(reader, writer, names):
    while data := await reader.read(1 << 20):
        for old, new in names:
            data = data.replace(old, new)
        writer.write(data)
    writer.close()


async def serve(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    await asyncio.gather(pump(reader, requests, []), pump(answers, writer, NAMES), return_exceptions=True)


async def main():
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))).serve_forever()


asyncio.run(main())
