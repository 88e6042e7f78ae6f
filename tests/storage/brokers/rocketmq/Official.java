import java.nio.charset.StandardCharsets;
import java.util.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.*;

/** Writes every kind of message to one topic, and prints what another holds. Arguments: name server and the topics. */
public class Official {
    static final String[] KEYS = {"a", "order 17", "polygenelubricants", "Zürich", "东京", "x😀y", "z".repeat(99)};

    public static void main(String[] arguments) throws Exception {
        write(arguments[0], arguments[1]);
        read(arguments[0], arguments[2]);
        System.exit(0);
    }

    static Message message(String topic, String body) {
        return new Message(topic, body.getBytes(StandardCharsets.UTF_8));
    }

    static void write(String address, String topic) throws Exception {
        TransactionMQProducer producer = new TransactionMQProducer("official");
        producer.setNamesrvAddr(address);
        producer.setSendMsgTimeout(60_000);
        producer.setMqClientApiTimeout(60_000);
        producer.setTransactionListener(new TransactionListener() {
            public LocalTransactionState executeLocalTransaction(Message message, Object outcome) {
                return (LocalTransactionState) outcome;
            }

            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                return LocalTransactionState.UNKNOW;
            }
        });
        producer.start();
        for (LocalTransactionState outcome : LocalTransactionState.values()) {
            producer.sendMessageInTransaction(message(topic, outcome.name()), outcome);
        }
        for (String key : KEYS) {
            Message message = message(topic, "keyed");
            message.setKeys(key);
            message.setTags("tag");
            message.putUserProperty("said", "\"" + key + "\"\n");
            producer.send(message, new SelectMessageQueueByHash(), key);
        }
        for (CompressionType codec : CompressionType.values()) {
            producer.setCompressType(codec);
            producer.send(message(topic, codec.name().repeat(5000)));
        }
        producer.send(List.of(message(topic, "first of two"), message(topic, "second of two")));
    }

    static void read(String address, String topic) throws Exception {
        DefaultMQPullConsumer consumer = new DefaultMQPullConsumer("official");
        consumer.setNamesrvAddr(address);
        consumer.setConsumerPullTimeoutMillis(60_000);
        consumer.start();
        MQClientManager.getInstance().getOrCreateMQClientInstance(consumer).getMQAdminImpl().setTimeoutMillis(60_000);
        for (MessageQueue queue : consumer.fetchSubscribeMessageQueues(topic)) {
            List<MessageExt> found = consumer.pull(queue, "wanted", 0, 32).getMsgFoundList();
            for (MessageExt message : found == null ? List.<MessageExt>of() : found) {
                String body = message.getBody() == null ? "none" : new String(message.getBody(), StandardCharsets.UTF_8);
                System.out.println(String.join("|", "read", message.getKeys(), body, message.getUserProperty("h")));
            }
        }
    }
}
