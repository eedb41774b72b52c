-- Rows as format 1 has them. Every later release must understand them.
INSERT INTO callboard_inbox (app, subscription, message) VALUES
    ('test', 'place', 'id:order-1'),
    ('test', 'place', 'sha256:4a99557e4033c3539de2eb65472017cad5f9557f7a0625a09f1c3f6e2ba69c4c');
INSERT INTO callboard_outbox (app, key, broker, destination, envelope, payload) VALUES
    ('test', -7, 'nats', 'events.a', '{"headers":[["Tenant","acme"],["Nats-Msg-Id","event-41"]],"stream":true}', '41'),
    ('test', -7, 'nats', 'events.b', '{"headers":[["Nats-Msg-Id","event-42"]],"stream":true}', '42');
