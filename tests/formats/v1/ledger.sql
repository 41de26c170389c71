-- A ledger as version 1 wrote it. Every later version must open it, so never edit or regenerate this file.
BEGIN TRANSACTION;
CREATE TABLE killcord_action_history (
	number INTEGER NOT NULL,
	action TEXT NOT NULL,
	ts DOUBLE NOT NULL,
	state TEXT NOT NULL,
	fence INTEGER NOT NULL,
	"by" TEXT NOT NULL,
	note TEXT NOT NULL,
	PRIMARY KEY (number),
	FOREIGN KEY(action) REFERENCES killcord_actions (id)
);
INSERT INTO "killcord_action_history" VALUES(1,'a-00b1b94530a3d4f24da1',1.70000000001500678058e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(2,'a-00b1b94530a3d4f24da1',1.70000000003001379964e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(3,'a-00b1b94530a3d4f24da1',1.70000000005000972752e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(4,'a-00b1b94530a3d4f24da1',1.70000000007901787757e+09,'verifying',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(5,'a-00b1b94530a3d4f24da1',1.70000000009700202941e+09,'verified',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(6,'a-00b1b94530a3d4f24da1',1.70000000011402058598e+09,'committed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(7,'a-bd72559e300dcaff78ac',1.70000000013401651385e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(8,'a-bd72559e300dcaff78ac',1.70000000014801764484e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(9,'a-bd72559e300dcaff78ac',1.70000000016801357271e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(10,'a-bd72559e300dcaff78ac',1.70000000018100881574e+09,'verifying',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(11,'a-bd72559e300dcaff78ac',1.70000000020603394502e+09,'undoing',1,'worker:4073','"the target shows the wrong effect"');
INSERT INTO "killcord_action_history" VALUES(12,'a-bd72559e300dcaff78ac',1.70000000022800111772e+09,'undoing',1,'worker:4073','"the target shows the wrong effect"');
INSERT INTO "killcord_action_history" VALUES(13,'a-bd72559e300dcaff78ac',1.7000000002480370998e+09,'rolled-back',1,'worker:4073','"the target shows the wrong effect"');
INSERT INTO "killcord_action_history" VALUES(14,'a-e29f9bc89e202ccff6c9',1.70000000026002669336e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(15,'a-e29f9bc89e202ccff6c9',1.70000000026803302767e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(16,'a-e29f9bc89e202ccff6c9',1.70000000028203415865e+09,'needs-review',1,'worker:4073','"it cannot be merged: the stock is frozen"');
INSERT INTO "killcord_action_history" VALUES(17,'a-429abdc5f42b7e4ec7e8',1.70000000030400156975e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(18,'a-429abdc5f42b7e4ec7e8',1.70000000031003642084e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(19,'a-429abdc5f42b7e4ec7e8',1.70000000032001423837e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(20,'a-49ebfa76899f87f83d34',1.70000000032600903513e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(21,'a-49ebfa76899f87f83d34',1.70000000033703303333e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(22,'a-49ebfa76899f87f83d34',1.70000000035103392605e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(23,'a-49ebfa76899f87f83d34',1.7000000003710298538e+09,'verifying',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(24,'a-49ebfa76899f87f83d34',1.7000000003950088024e+09,'verified',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(25,'a-49ebfa76899f87f83d34',1.70000000041303324697e+09,'committed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(26,'a-bddc6b343d811e2f4074',1.7000000004220054149e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(27,'a-bddc6b343d811e2f4074',1.70000000044002985951e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(28,'a-bddc6b343d811e2f4074',1.70000000046103143689e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(29,'a-bddc6b343d811e2f4074',1.7000000004940226078e+09,'approved',1,'worker:4073','"it did not happen (HTTPError: HTTP Error 404: Not Found)"');
INSERT INTO "killcord_action_history" VALUES(30,'a-bddc6b343d811e2f4074',1.70000000050400042533e+09,'abandoned',1,'worker:4073','"HTTPError: HTTP Error 404: Not Found"');
INSERT INTO "killcord_action_history" VALUES(31,'a-429abdc5f42b7e4ec7e8',1.70000000051502442362e+09,'undoing',1,'worker:4073','"step 2 (pay, a-bddc6b343d811e2f4074) is abandoned: HTTPError: HTTP Error 404: Not Found"');
INSERT INTO "killcord_action_history" VALUES(32,'a-49ebfa76899f87f83d34',1.70000000063302803042e+09,'undoing',2,'worker:4073','"its sequence is being undone"');
INSERT INTO "killcord_action_history" VALUES(33,'a-e1f5d906e1ef314cea9c',1.70000000065302395817e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(34,'a-e1f5d906e1ef314cea9c',1.70000000066203618047e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(35,'a-e1f5d906e1ef314cea9c',1.70000000067000222201e+09,'in-flight',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(36,'a-e1f5d906e1ef314cea9c',1.70000000070303368569e+09,'verifying',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(37,'a-e1f5d906e1ef314cea9c',1.70000000072202372544e+09,'verified',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(38,'a-e1f5d906e1ef314cea9c',1.7000000007380366325e+09,'committed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(39,'a-49ebfa76899f87f83d34',1.70000000075602078443e+09,'rolled-back',2,'worker:4073','"its sequence is being undone"');
INSERT INTO "killcord_action_history" VALUES(40,'a-429abdc5f42b7e4ec7e8',1.70000000076302123066e+09,'rolled-back',1,'worker:4073','"step 2 (pay, a-bddc6b343d811e2f4074) is abandoned: HTTPError: HTTP Error 404: Not Found"');
INSERT INTO "killcord_action_history" VALUES(41,'a-47393521366acf512e0c',1.70000000078201127058e+09,'proposed',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(42,'a-47393521366acf512e0c',1.70000000078901195533e+09,'approved',1,'worker:4073','""');
INSERT INTO "killcord_action_history" VALUES(43,'a-47393521366acf512e0c',1.70000000081701421739e+09,'in-flight',1,'worker:4073','""');
CREATE TABLE killcord_actions (
	id TEXT NOT NULL,
	"key" TEXT NOT NULL,
	agent TEXT NOT NULL,
	session TEXT,
	action TEXT NOT NULL,
	args TEXT NOT NULL,
	undo TEXT NOT NULL,
	parent TEXT,
	compensates BOOLEAN NOT NULL,
	state TEXT NOT NULL,
	note TEXT NOT NULL,
	created DOUBLE NOT NULL,
	updated DOUBLE NOT NULL,
	acted DOUBLE,
	fence INTEGER NOT NULL,
	lease_until DOUBLE,
	approved_until DOUBLE,
	doubted BOOLEAN NOT NULL,
	wrong BOOLEAN NOT NULL,
	paused_in TEXT,
	value TEXT,
	etag TEXT,
	draft TEXT,
	result TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "killcord_actions" VALUES('a-00b1b94530a3d4f24da1','"paid"','billing','null','transfer','{"to": "bob", "amount": 100}','direct',NULL,0,'committed','""',1700000000.0,1.70000000011301493642e+09,1.70000000004900383944e+09,1,NULL,NULL,0,0,NULL,NULL,NULL,NULL,'{"to": "bob", "amount": 100, "key": "a-00b1b94530a3d4f24da1"}');
INSERT INTO "killcord_actions" VALUES('a-bd72559e300dcaff78ac','"wrong"','billing','null','transfer','{"to": "bob", "amount": 100}','direct',NULL,0,'rolled-back','"the target shows the wrong effect"',1.70000000013401651385e+09,1.7000000002480370998e+09,1.70000000016700768476e+09,1,NULL,NULL,1,1,NULL,NULL,NULL,NULL,'{"to": "bob", "amount": 1000, "key": "a-bd72559e300dcaff78ac"}');
INSERT INTO "killcord_actions" VALUES('a-e29f9bc89e202ccff6c9','"frozen"','billing','null','take','{"count": 2}','compensate',NULL,0,'needs-review','"it cannot be merged: the stock is frozen"',1.70000000025902080541e+09,1.70000000028203415865e+09,NULL,1,NULL,NULL,0,0,'approved','{"cards": 20, "frozen": true}','"\"v1\""','null',NULL);
INSERT INTO "killcord_actions" VALUES('a-429abdc5f42b7e4ec7e8','"pair"','billing','null','sequence','{"steps": [{"action": "pay", "args": {"to": "bob", "amount": 100}}, {"action": "pay", "args": {"to": "bob", "amount": 100}}]}','compensate',NULL,0,'rolled-back','"step 2 (pay, a-bddc6b343d811e2f4074) is abandoned: HTTPError: HTTP Error 404: Not Found"',1.70000000030001854898e+09,1.70000000076000380515e+09,1.70000000032001423837e+09,1,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "killcord_actions" VALUES('a-49ebfa76899f87f83d34','"pair/1"','billing','null','pay','{"to": "bob", "amount": 100}','compensate','a-429abdc5f42b7e4ec7e8',0,'rolled-back','"its sequence is being undone"',1.70000000032600903513e+09,1.70000000075002598767e+09,1.7000000003500282765e+09,2,NULL,NULL,0,0,NULL,NULL,NULL,NULL,'{"to": "bob", "amount": 100, "key": "a-49ebfa76899f87f83d34"}');
INSERT INTO "killcord_actions" VALUES('a-bddc6b343d811e2f4074','"pair/2"','billing','null','pay','{"to": "bob", "amount": 100}','compensate','a-429abdc5f42b7e4ec7e8',0,'abandoned','"HTTPError: HTTP Error 404: Not Found"',1.70000000042099952695e+09,1.70000000050400042533e+09,1.70000000045801401143e+09,1,NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "killcord_actions" VALUES('a-e1f5d906e1ef314cea9c','"pair/1/undo"','billing','null','pay','{"to": "bob", "amount": -100}','compensate','a-49ebfa76899f87f83d34',1,'committed','""',1.70000000065302395817e+09,1.7000000007350189686e+09,1.70000000066903662679e+09,1,NULL,NULL,0,0,NULL,NULL,NULL,NULL,'{"to": "bob", "amount": -100, "key": "a-e1f5d906e1ef314cea9c"}');
INSERT INTO "killcord_actions" VALUES('a-47393521366acf512e0c','"crashed"','billing','null','transfer','{"to": "cy", "amount": 7}','direct',NULL,0,'in-flight','""',1.70000000077400493627e+09,1.70000000081202530858e+09,1.70000000081202530858e+09,1,1.70000000181202530862e+09,NULL,0,0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE killcord_ledger_versions (
	version INTEGER NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "killcord_ledger_versions" VALUES(1);
CREATE INDEX ix_killcord_actions_parent ON killcord_actions (parent);
CREATE INDEX ix_killcord_actions_state ON killcord_actions (state);
CREATE INDEX ix_killcord_actions_created ON killcord_actions (created);
CREATE INDEX ix_killcord_actions_agent ON killcord_actions (agent, created);
CREATE INDEX ix_killcord_action_history_action ON killcord_action_history (action);
COMMIT;
