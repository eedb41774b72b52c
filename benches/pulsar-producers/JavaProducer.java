import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.concurrent.Semaphore;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;

/** The Java side of {@code src/main.rs}, which describes the orders and the answers. */
public final class JavaProducer {
    private JavaProducer() {}

    public static void main(String[] arguments) throws Exception {
        try (PulsarClient client = PulsarClient.builder().serviceUrl(arguments[0]).build()) {
            BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                run(client, line.split("\t"));
            }
        }
    }

    private static void run(PulsarClient client, String[] words) throws Exception {
        int count = Integer.parseInt(words[2]);
        int window = Integer.parseInt(words[3]);
        byte[][] payloads = Files.readAllLines(Path.of(words[4])).stream()
                .map(it -> it.getBytes(StandardCharsets.UTF_8))
                .toArray(byte[][]::new);
        // Its default batches are of 1,000 messages or 128 KiB, and wait for 1 ms.
        try (Producer<byte[]> producer = client.newProducer()
                .topic(words[0])
                .compressionType(CompressionType.valueOf(words[1]))
                .blockIfQueueFull(true)
                .create()) {
            producer.send(payloads[0]);
            Semaphore room = new Semaphore(window);
            Duration cpu = cpu();
            long start = System.nanoTime();
            for (int number = 0; number < count; number++) {
                room.acquire();
                producer.sendAsync(payloads[number % payloads.length]).whenComplete((id, error) -> {
                    if (error != null) {
                        error.printStackTrace();
                        Runtime.getRuntime().halt(1);
                    }
                    room.release();
                });
            }
            room.acquire(window);
            System.out.println("took\t" + (System.nanoTime() - start) + "\t" + cpu().minus(cpu).toNanos());
        }
    }

    private static Duration cpu() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow();
    }
}
