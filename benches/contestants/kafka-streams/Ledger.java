import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.ObjectWriter;
import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListConsumerGroupOffsetsOptions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * The ledger on Kafka Streams with exactly_once_v2. Its arguments are the broker and a folder.
 *
 * <p>It reads orders from standard input, with tabs between their words:
 *
 * <ul>
 *   <li>{@code fill partitions count}, and then that many lines of a key and a payload. It answers
 *       {@code filled}.
 *   <li>{@code run name count isTuned threads}. It answers with a line of {@code balance key cents}
 *       for each committed account, and then {@code took}, the nanoseconds that passed and those of
 *       CPU.
 * </ul>
 */
public final class Ledger {
    private static final String TOPIC = "orders";
    private static final String STORE = "accounts";
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final OperatingSystemMXBean SYSTEM =
            ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

    private final String broker;
    private final String folder;
    private final Admin admin;

    /** A change, as every contestant decodes it. */
    public static final class Order {
        public long id;
        public int quantity;
        public String note;
    }

    /** One key's state. */
    public static final class Account {
        public long cents;
    }

    /** The clocks at one moment. */
    private record Usage(long wall, long cpu) {
        static Usage now() {
            return new Usage(System.nanoTime(), SYSTEM.getProcessCpuTime());
        }
    }

    /** What the tasks of one run share. */
    private static final class Run {
        final AtomicLong calls = new AtomicLong();
        final CompletableFuture<Void> handled = new CompletableFuture<>();
        final long count;
        volatile Usage start;

        Run(long count) {
            this.count = count;
        }
    }

    private static final class Book extends ContextualProcessor<String, Order, Void, Void> {
        private final Run run;
        private KeyValueStore<String, Account> accounts;

        Book(Run run) {
            this.run = run;
        }

        @Override
        public void init(ProcessorContext<Void, Void> context) {
            super.init(context);
            accounts = context.getStateStore(STORE);
        }

        @Override
        public void process(Record<String, Order> change) {
            long call = run.calls.incrementAndGet();
            if (call == 1) {
                run.start = Usage.now();
            }
            Account stored = accounts.get(change.key());
            Account account = stored == null ? new Account() : stored;
            account.cents += change.value().id;
            accounts.put(change.key(), account);
            if (call == run.count) {
                // So that the clock does not include the rest of a commit interval.
                context().commit();
                run.handled.complete(null);
            }
        }
    }

    private Ledger(String broker, String folder, Admin admin) {
        this.broker = broker;
        this.folder = folder;
        this.admin = admin;
    }

    public static void main(String[] args) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try (Admin admin = Admin.create(Map.<String, Object>of("bootstrap.servers", args[0]))) {
            Ledger ledger = new Ledger(args[0], args[1], admin);
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split("\t");
                long count = Long.parseLong(words[2]);
                if (words[0].equals("fill")) {
                    ledger.fill(Integer.parseInt(words[1]), count, input);
                } else {
                    ledger.run(words[1], count, Boolean.parseBoolean(words[3]), words[4]);
                }
            }
        } catch (Exception failure) {
            // The library's threads would keep the process alive.
            failure.printStackTrace();
            System.exit(1);
        }
    }

    private void fill(int partitions, long count, BufferedReader input) throws Exception {
        admin.createTopics(List.of(new NewTopic(TOPIC, partitions, (short) 1))).all().get();
        // One request at a time, so that a partition that is not ready yet reorders nothing.
        Map<String, Object> config =
                Map.of("bootstrap.servers", broker, "max.in.flight.requests.per.connection", 1);
        try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer())) {
            for (long sent = 0; sent < count; sent++) {
                String[] words = input.readLine().split("\t");
                producer.send(new ProducerRecord<>(TOPIC, words[0], words[1]));
            }
        }
        System.out.println("filled");
    }

    private void run(String name, long count, boolean isTuned, String threads) throws Exception {
        Run run = new Run(count);
        var store = isTuned ? Stores.inMemoryKeyValueStore(STORE) : Stores.persistentKeyValueStore(STORE);
        Topology topology = new Topology();
        topology.addSource("changes", new StringDeserializer(), json(Order.class).deserializer(), TOPIC);
        topology.addProcessor("book", () -> new Book(run), "changes");
        // As `aggregate` has it.
        var accounts = Stores.keyValueStoreBuilder(store, Serdes.String(), json(Account.class));
        topology.addStateStore(accounts.withCachingEnabled(), "book");

        Usage end;
        try (KafkaStreams streams = new KafkaStreams(topology, settings(name, isTuned, threads))) {
            streams.setUncaughtExceptionHandler(failure -> {
                run.handled.completeExceptionally(failure);
                return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
            });
            streams.start();
            run.handled.get(10, TimeUnit.MINUTES);
            while (committed(name) < count) {
                Thread.sleep(5);
            }
            end = Usage.now();
        }
        String changelog = name + "-" + STORE + "-changelog";
        StringBuilder lines = new StringBuilder();
        balances(changelog).forEach((key, cents) -> lines.append("balance\t" + key + "\t" + cents + "\n"));
        admin.deleteTopics(List.of(changelog)).all().get();
        System.out.print(lines);
        System.out.println("took\t" + (end.wall() - run.start.wall()) + "\t" + (end.cpu() - run.start.cpu()));
    }

    private Properties settings(String name, boolean isTuned, String threads) {
        Properties settings = new Properties();
        settings.put("application.id", name);
        settings.put("bootstrap.servers", broker);
        settings.put("state.dir", folder);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("num.stream.threads", threads);
        if (isTuned) {
            settings.put("statestore.cache.max.bytes", 256L << 20);
            settings.put("commit.interval.ms", 1000);
            settings.put("producer.batch.size", 256 << 10);
        }
        return settings;
    }

    private long committed(String group) throws Exception {
        var options = new ListConsumerGroupOffsetsOptions().requireStable(false);
        var offsets = admin.listConsumerGroupOffsets(group, options).partitionsToOffsetAndMetadata().get();
        return offsets.values().stream().mapToLong(OffsetAndMetadata::offset).sum();
    }

    /** Reads what the broker has, and not what the process remembers. */
    private Map<String, Long> balances(String changelog) {
        Map<String, Long> balances = new HashMap<>();
        Map<String, Object> config = Map.of("bootstrap.servers", broker, "isolation.level", "read_committed",
                "max.poll.records", 100_000, "fetch.max.wait.ms", 10);
        try (var reader = new KafkaConsumer<>(config, new StringDeserializer(), json(Account.class).deserializer())) {
            List<TopicPartition> partitions = reader.partitionsFor(changelog).stream()
                    .map(it -> new TopicPartition(changelog, it.partition()))
                    .toList();
            reader.assign(partitions);
            reader.seekToBeginning(partitions);
            Map<TopicPartition, Long> ends = reader.endOffsets(partitions);
            while (partitions.stream().anyMatch(it -> reader.position(it) < ends.get(it))) {
                for (ConsumerRecord<String, Account> account : reader.poll(Duration.ofMillis(100))) {
                    balances.put(account.key(), account.value().cents);
                }
            }
        }
        return balances;
    }

    private static <T> Serde<T> json(Class<T> type) {
        ObjectReader reader = JSON.readerFor(type);
        ObjectWriter writer = JSON.writerFor(type);
        return Serdes.serdeFrom(
                (topic, value) -> {
                    try {
                        return value == null ? null : writer.writeValueAsBytes(value);
                    } catch (IOException failure) {
                        throw new UncheckedIOException(failure);
                    }
                },
                (topic, bytes) -> {
                    try {
                        return bytes == null ? null : reader.<T>readValue(bytes);
                    } catch (IOException failure) {
                        throw new UncheckedIOException(failure);
                    }
                });
    }
}
