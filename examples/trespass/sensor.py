"""A position sensor that obeys gridcep over MQTT. It needs only paho-mqtt.

    python sensor.py camera --power 374 --accuracy 0.5 &
    python sensor.py lte --power 1634 --accuracy 0.5 &
    gridcep serve app.sql --state state --input Location=mqtt://localhost:1883/location \\
        --sensors mqtt://localhost:1883/sensors/# --commands 'mqtt://localhost:1883/commands/{source}'

Alice strolls round the spot. Kill the camera, and the alerts go on by LTE.
"""

import argparse
import json
import math
import random
import time
from datetime import UTC, datetime

from paho.mqtt import client as paho

SPOT = (60, 185)


def true_position(now):
    return SPOT[0] + 40 * math.cos(now / 30), SPOT[1] + 40 * math.sin(now / 30)


class Sensor:
    def __init__(self, options):
        self.options = options
        self.targets = []
        self.topic = f"sensors/{options.name}"
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_connect = self.advertise
        self.client.on_message = self.obey
        if options.last_will:
            self.client.will_set(self.topic, self.message("leave"), qos=1, retain=True)

    def message(self, kind, **fields):
        return json.dumps({"version": 1, "type": kind, "source": self.options.name, **fields})

    def advertise(self, client, *_):
        """Retained, so that a server which starts later hears of it too."""
        options = self.options
        client.subscribe(f"commands/{options.name}", qos=1)
        normal = {"power": options.power, "interval": options.interval, "accuracy": options.accuracy}
        advert = {
            "stream": "Location",
            "key": "person",
            "targets": ["alice"],
            "configurations": {"normal": normal},
        }
        client.publish(self.topic, self.message("advertise", **advert), qos=1, retain=True)

    def obey(self, client, _, received):
        command = json.loads(received.payload)
        client.publish(self.topic, self.message("confirm", command=command["command"]), qos=1)
        self.targets = command["targets"] if command["action"] == "on" else []

    def run(self):
        options = self.options
        self.client.connect(options.host, options.port)
        self.client.loop_start()
        interval, deviation = options.interval / 1000, options.accuracy / math.sqrt(2)
        while True:
            time.sleep(interval - time.time() % interval)
            now = time.time()
            for person in self.targets:
                x, y = (random.gauss(value, deviation) for value in true_position(now))
                ts = datetime.fromtimestamp(now, UTC).isoformat()
                event = {"ts": ts, "person": person, "sensor": options.name, "x": x, "y": y}
                self.client.publish("location", json.dumps(event), qos=1)


def main():
    parser = argparse.ArgumentParser(description="A position sensor that obeys gridcep over MQTT.")
    parser.add_argument("name")
    parser.add_argument("--power", type=float, required=True, help="in milliwatts")
    parser.add_argument("--accuracy", type=float, required=True, help="in metres")
    parser.add_argument("--interval", type=float, default=1000, help="in milliseconds")
    parser.add_argument("--last-will", action="store_true", help="have the broker say when it is gone")
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=1883)
    Sensor(parser.parse_args()).run()


if __name__ == "__main__":
    main()
