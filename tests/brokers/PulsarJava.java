import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.AuthenticationFactory;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.transaction.Transaction;

/** Does with Pulsar's Java client what each line of standard input says, and answers "done". */
public class PulsarJava {
    public static void main(String[] arguments) throws Exception {
        var client = PulsarClient.builder()
                .serviceUrl(arguments[0])
                .authentication(AuthenticationFactory.token(arguments[1]))
                .enableTransaction(true)
                .build();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Map<String, Producer<byte[]>> producers = new HashMap<>();
        Transaction transaction = null;
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ");
            if (words.length > 1 && !producers.containsKey(words[1])) {
                producers.put(words[1], client.newProducer().topic(words[1]).sendTimeout(0, TimeUnit.SECONDS).create());
            }
            var producer = words.length > 1 ? producers.get(words[1]) : null;
            switch (words[0]) {
                case "key" -> producer.newMessage().key(words[2]).value(words[2].getBytes()).send();
                case "bytes" -> producer.newMessage()
                        .keyBytes(HexFormat.of().parseHex(words[2]))
                        .value(words[2].getBytes())
                        .send();
                case "begin" -> transaction = client.newTransaction().build().get();
                case "add" -> producer.newMessage(transaction).value(words[2].getBytes()).send();
                case "commit" -> transaction.commit().get();
                case "abort" -> transaction.abort().get();
                default -> throw new IllegalArgumentException(line);
            }
            System.out.println("done");
        }
        System.exit(0);
    }
}
