import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.security.KeyPairGenerator;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.ProducerBuilder;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.TypedMessageBuilder;

/**
 * Drives the official client against the broker in the first argument. Each input line is an
 * order, with tabs between its words:
 *
 * <ul>
 *   <li>{@code producer TOPIC OPTION=VALUE...} flushes and replaces the producer.
 *   <li>{@code send OPTION=VALUE...} sends a message, whose value is null unless it is given.
 *   <li>{@code read TOPIC SUBSCRIPTION} prints the next message's key and value.
 * </ul>
 */
public final class JavaClient {
    private final PulsarClient client;
    private final List<CompletableFuture<?>> receipts = new ArrayList<>();
    private Producer<byte[]> producer;

    private JavaClient(PulsarClient client) {
        this.client = client;
    }

    public static void main(String[] arguments) throws Exception {
        try (PulsarClient client = PulsarClient.builder().serviceUrl(arguments[0]).build()) {
            JavaClient driver = new JavaClient(client);
            BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split("\t");
                switch (words[0]) {
                    case "producer" -> driver.open(words[1], options(words));
                    case "send" -> driver.send(options(words));
                    case "read" -> driver.read(words[1], words[2]);
                    default -> throw new IllegalArgumentException(words[0]);
                }
            }
            driver.flush();
        }
    }

    private static Map<String, String> options(String[] words) {
        Map<String, String> options = new HashMap<>();
        for (String word : words) {
            String[] parts = word.split("=", 2);
            if (parts.length == 2) {
                options.put(parts[0], parts[1]);
            }
        }
        return options;
    }

    private void open(String topic, Map<String, String> options) throws Exception {
        flush();
        // With no timer, only the count and the flush end a batch, so a test knows its batches.
        ProducerBuilder<byte[]> builder = client.newProducer()
                .topic(topic)
                .enableBatching(options.containsKey("batch"))
                .batchingMaxMessages(Integer.parseInt(options.getOrDefault("batch", "1")))
                .batchingMaxPublishDelay(1, TimeUnit.HOURS)
                .compressionType(CompressionType.valueOf(options.getOrDefault("compression", "NONE")))
                .enableChunking(options.containsKey("chunk"));
        if (options.containsKey("chunk")) {
            builder.chunkMaxMessageSize(Integer.parseInt(options.get("chunk")));
        }
        if (options.containsKey("encrypt")) {
            builder.addEncryptionKey(options.get("encrypt")).defaultCryptoKeyReader(publicKey());
        }
        producer = builder.create();
    }

    private static String publicKey() throws Exception {
        byte[] key = KeyPairGenerator.getInstance("RSA").generateKeyPair().getPublic().getEncoded();
        String pem = "-----BEGIN PUBLIC KEY-----\n" + Base64.getMimeEncoder().encodeToString(key)
                + "\n-----END PUBLIC KEY-----\n";
        return "data:application/x-pem-file;base64," + Base64.getEncoder().encodeToString(pem.getBytes(UTF_8));
    }

    private void send(Map<String, String> options) {
        TypedMessageBuilder<byte[]> message = producer.newMessage();
        String value = options.remove("value");
        message.value(value == null ? null : value.getBytes(UTF_8));
        options.forEach((name, text) -> {
            switch (name) {
                case "key" -> message.key(text);
                case "keyBytes" -> message.keyBytes(text.getBytes(UTF_8));
                case "orderingKey" -> message.orderingKey(text.getBytes(UTF_8));
                case "eventTime" -> message.eventTime(Long.parseLong(text));
                default -> message.property(name, text);
            }
        });
        receipts.add(message.sendAsync());
    }

    private void flush() throws Exception {
        if (producer != null) {
            producer.flush();
            receipts.forEach(CompletableFuture::join);
        }
    }

    private void read(String topic, String subscription) throws Exception {
        try (Consumer<byte[]> consumer = client.newConsumer().topic(topic).subscriptionName(subscription).subscribe()) {
            Message<byte[]> message = consumer.receive(60, TimeUnit.SECONDS);
            System.out.println("read\t" + message.getKey() + "\t" + new String(message.getValue(), UTF_8));
        }
    }
}
