"""The traffic switch: the last `traffic` message of the control topic, which therefore works without Redis."""

import asyncio
import logging
import time

from stream_app.config.settings import Settings
from stream_app.errors import JugglerError
from stream_app.experiment.assignment import TrafficLevel
from stream_app.kafka.control_messages import ControlMessage, send_control_message
from stream_app.serving.control_follower import ControlFollower
from stream_app.serving.traffic_backup import TrafficBackup, TrafficSetting

logger = logging.getLogger(__name__)

RENEWAL_SECONDS = 3600
BACKUP_SECONDS = 60  # a copy that Redis refused or lost is written again after this long


class TrafficSwitch:
    """`traffic` follows `control`, and keeps its last value while Kafka is unavailable.

    A control topic that the user created may delete old records. So the level is published again every
    `RENEWAL_SECONDS`, and a `TrafficBackup` restores it if the record expired while no worker ran.
    """

    def __init__(self, settings: Settings, control: ControlFollower) -> None:
        self.traffic = TrafficLevel()
        #: None until a level has been set.
        self.setting: TrafficSetting | None = None
        self._settings, self._control = settings, control
        self._backup = TrafficBackup(settings)
        self._published_at = 0.0
        control.add_handler("traffic", self._handle_message)

    async def restore_backup(self) -> None:
        """Take the backup's level if it is later than the control topic's. Call it after reading that topic."""
        setting = await asyncio.to_thread(self._backup.load_setting)
        if setting and (not self.setting or setting.set_at > self.setting.set_at):
            logger.warning("%s no longer has the traffic level: using the backup.", self._settings.topics.control)
            self._apply_setting(setting, published_at=0)

    async def run(self) -> None:
        """Keep the backup and the control topic's record current, until cancelled."""
        saved_setting, saved_at = None, 0.0
        while True:
            if (setting := self.setting) is not None:
                if setting != saved_setting:
                    await asyncio.to_thread(self._backup.save_to_file, setting)
                if setting != saved_setting or time.time() > saved_at + BACKUP_SECONDS:
                    await asyncio.to_thread(self._backup.save_to_redis, setting)
                    saved_setting, saved_at = setting, time.time()
                if self._control.connected and time.time() > self._published_at + RENEWAL_SECONDS:
                    await self._renew_setting(setting)
            await asyncio.sleep(0.25)

    async def _renew_setting(self, setting: TrafficSetting) -> None:
        self._published_at = time.time()
        try:
            await send_control_message(self._settings, ControlMessage("traffic", setting.level, renews=setting.set_at))
        except JugglerError as error:
            logger.error("Cannot publish the traffic level again: %s", error)

    def _handle_message(self, message: ControlMessage, timestamp: float) -> None:
        previous_set_at = self.setting.set_at if self.setting else 0.0
        if message.renews is None:  # the later message wins, even if its producer's clock is behind
            self._apply_setting(TrafficSetting(max(timestamp, previous_set_at + 0.001), message.traffic), timestamp)
        elif message.renews >= previous_set_at:
            self._apply_setting(TrafficSetting(message.renews, message.traffic), timestamp)

    def _apply_setting(self, setting: TrafficSetting, published_at: float) -> None:
        traffic = TrafficLevel.parse(setting.level)
        if traffic != self.traffic and self._control.connected:
            logger.info("Traffic is now %s.", traffic)
        self.traffic, self.setting, self._published_at = traffic, setting, published_at


async def read_switch(settings: Settings) -> TrafficSwitch:
    """Return the switch as the control topic has it or, if that has lost its records, as the backup has it."""
    control = ControlFollower(settings)
    switch = TrafficSwitch(settings, control)
    await control.read_to_end()
    if not switch.setting and control.has_expired_records:
        await switch.restore_backup()
    return switch


async def read_traffic(settings: Settings) -> TrafficLevel:
    """Return the traffic level in force."""
    return (await read_switch(settings)).traffic


async def set_traffic(settings: Settings, traffic: TrafficLevel) -> int:
    """Publish `traffic`, and return the message's offset. Raises KafkaError if the control topic does not exist."""
    return await send_control_message(settings, ControlMessage("traffic", str(traffic)))
